import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from runferry.cli import check, main
from runferry.errors import InputError
from runferry.model.common.yaml import read_documents, to_data

FILES = {
    "ci/run.yml": """\
vars: {IMAGE: "jax:1"}
jobs:
  train:
    target: dgx
    image: ${{ vars.IMAGE }}
    nodes: 2
    gpus-per-node: 8
    run: python train.py
  multi:
    target: dgx
    needs: train
    script: ci/multi.sub
  te:
    target: eks
    matrix: {gpus: [2, 4]}
    manifest: ci/te.yml
    credentials: {username: ci, password-secret: TOKEN}
    replace: {N_GPU: "${{ matrix.gpus }}"}
""",
    "ci/multi.sub": "#!/bin/bash\n#SBATCH --nodes=3 --time=10\nsrun hostname\n",
    "ci/te.yml": """\
apiVersion: batch/v1
kind: Job
metadata: {name: "${{ job.id }}", annotations: {sha: "at ${{ github.sha }}"}}
spec:
  template:
    spec:
      hostNetwork: true
      restartPolicy: Never
      imagePullSecrets: [{name: made-by-the-workflow}]
      containers: [{name: main, image: ghcr.io/acme/te, resources: {limits: {nvidia.com/gpu: N_GPU}}}]
""",
    "config.toml": """\
[targets.dgx]
kind = "slurm"
workspace = "/nfs/ci"
ssh = "127.0.0.1:1"
defaults = {account = "research"}

[targets.eks]
kind = "kubernetes"
namespace = "gpu-ci"
""",
}


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "ci").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.setenv("GITHUB_SHA", "abc123")


@pytest.fixture
def output(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("check contacted something"))

    def run(file="ci/run.yml", **options):
        check.command([Path(file)], full=True, **options)
        return capsys.readouterr().out

    return run


def test_without_a_config_it_lists_the_jobs_and_says_what_it_assumes(output):
    text = output(var=["IMAGE=jax:2"])
    assert "assuming Slurm" in text
    assert re.search(r"^# train +dgx +slurm +2 +16 +360$", text, re.MULTILINE)
    assert re.search(r"^# multi +dgx +slurm +3 +0 +10 +train$", text, re.MULTILINE)
    assert re.search(r"^# te \(4\) +eks +kubernetes +1 +4 ", text, re.MULTILINE)
    for shown in (
        "--gpus-per-node=8",
        "jax:2",
        "python train.py",
        "srun hostname",
        'allow = ["host-network"]',
    ):
        assert shown in text


def test_a_login_node_job_is_said_to_run_there(output):
    Path("fetch.yml").write_text("jobs: {fetch: {login-node: true, run: ./fetch.sh}}")
    text = output("fetch.yml")
    assert "# Its commands run on the login node" in text and "start_on_login_node" not in text


def test_the_output_for_a_manifest_is_a_manifest(output):
    secret, job = map(to_data, read_documents(output(only=["te-4"]), "out"))
    pod = job["spec"]["template"]["spec"]
    assert job["metadata"]["annotations"]["sha"] == "at abc123"
    assert str(pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) == "4"
    assert pod["imagePullSecrets"] == [{"name": secret["metadata"]["name"]}]


def test_with_a_config_the_targets_settings_apply(output):
    text = output(only=["multi"], config=Path("config.toml"))
    assert "--account=research" in text
    assert "/nfs/ci/" in text
    assert "assuming" not in text
    with pytest.raises(InputError, match=r'^ci/run.yml:13: .*allow = \["host-network"\]'):
        output(config=Path("config.toml"))


def test_paths_are_from_the_repositorys_root_wherever_it_is_run(output, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    monkeypatch.chdir("ci")
    assert "srun hostname" in output("run.yml")


def test_in_a_workflow_a_value_cannot_issue_a_command(output, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    Path("ci/run.yml").write_text("jobs: {a: {run: make}}")
    first, *middle, last = output(var=["TITLE=x\n::error::y"]).splitlines()
    assert any(line.startswith("::error::") for line in middle)
    assert re.fullmatch(r"::stop-commands::\w{32}", first)
    assert last == f"::{first[-32:]}::"


@pytest.mark.parametrize("arguments", [["check", "ci/run.yml", "--only", "##[error]x"], ["results", "a.xml"]])
def test_nor_can_an_error_or_a_tests_name(arguments, monkeypatch, capsys):
    Path("a.xml").write_text('<testsuite><testcase name="##[error]x"><failure/></testcase></testsuite>')
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setattr(sys, "argv", ["runferry", *arguments])
    with pytest.raises(SystemExit):
        main.main()
    shown = "".join(capsys.readouterr())
    assert re.fullmatch(r"::stop-commands::(\w{32})\n.*##\[error.*\n::\1::\n", shown, re.DOTALL)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("run: x", {"var": ["IMAGE"]}, "--var takes NAME=VALUE"),
        ("run: x, slurm: {wrap: y}", {}, "ci/run.yml:1: --wrap is not allowed"),
        ("manifest: ci/multi.sub", {}, "ci/run.yml:1: ci/multi.sub:3: a Kubernetes object must be"),
        (
            "run: x",
            {"config": Path("config.toml")},
            "ci/run.yml:1: the job 'a' names no target. Give --target: dgx, eks",
        ),
        ("run: x", {"config": Path("gone.toml")}, "gone.toml: cannot be read"),
    ],
)
def test_a_fault_is_refused_before_anything_is_printed(output, capsys, job, options, message):
    Path("ci/run.yml").write_text(f"jobs: {{a: {{{job}}}}}")
    with pytest.raises(InputError, match=f"^{message}"):
        output(**options)
    assert capsys.readouterr().out == ""


def test_text_that_the_locale_cannot_show_is_no_failure():
    Path("ci/run.yml").write_text("name: Café\njobs: {a: {run: make}}")
    command = [sys.executable, "-m", "runferry", "check", "ci/run.yml"]
    done = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert b"is valid: Caf?" in done.stdout


def test_the_command_exits_2_with_one_line_and_no_traceback():
    Path("ci/run.yml").write_text("jobs:\n  a:\n    rnu: x\n")
    done = subprocess.run(
        [sys.executable, "-m", "runferry", "check", "ci/run.yml"], capture_output=True, text=True
    )
    message = "runferry: ci/run.yml:3: unknown key 'rnu' in 'a'. Did you mean 'run'?\n"
    assert (done.returncode, done.stdout, done.stderr) == (2, "", message)


def errors_in(text, output):
    Path("ci/run.yml").write_text(text)
    with pytest.raises(InputError) as caught:
        output()
    return str(caught.value).splitlines()


def test_all_errors_are_reported_in_one_run_and_each_only_once(output):
    text = """\
nmae: ci
badge: maybe
jobs:
  a:
    matrix: {n: [%s]}
    rnu: x
    nodes: two
    env: {A-B: 1,
          UID: 0}
  b: {run: x, needs: z}
  c: {run: x, matrix: {n: []}}
  d: {script: gone.sub, needs: c}
""" % ", ".join(map(str, range(100)))  # noqa: UP031
    lines = sorted(int(error.split(":")[1]) for error in errors_in(text, output))
    assert lines == [1, 2, 6, 7, 8, 9, 10, 11, 12]


def test_what_targets_refuse_is_reported_for_every_job(output):
    text = "jobs:\n  a: {run: x, slurm: {wrap: y}}\n  b: {run: x, slurm: {wait: true}}"
    assert [error[:12] for error in errors_in(text, output)] == ["ci/run.yml:2", "ci/run.yml:3"]


def test_a_flood_of_errors_is_cut_short(output):
    errors = errors_in("jobs:\n" + "".join(f"  j{n}: {{run: x, nodes: 0}}\n" for n in range(100)), output)
    assert (len(errors), errors[-1]) == (31, "There may be more errors.")


def test_it_warns_of_a_variable_in_env_and_names_jobs_that_are_left_out(capsys):
    Path("ci/run.yml").write_text("""\
vars: {PROMPT: $HOME}
jobs:
  a: {run: x, matrix: {n: [$A, $B]}, env: {PATH: "/opt/bin:$PATH", PRICE: $5, POD: $(NAME)}}
  b: {run: x, if: false}
""")
    check.command([Path("ci/run.yml")])
    out, err = capsys.readouterr()
    [warning] = err.splitlines()
    assert warning.startswith("runferry: warning: ci/run.yml:3: PATH under 'env' holds $PATH, which is not")
    assert "# b is skipped. Its 'if' is false." in out
