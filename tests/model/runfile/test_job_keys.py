import pytest

from runferry.model.data import plan
from runferry.model.data.plan import Checkout, Credentials, Gate, Mount, ScriptBody, TextFile
from tests.support.run_files import FILES, plan_of, refusal, with_job

RUN = "run: make\n"
IMAGE = "run: make\nimage: jax\n"
MANIFEST = "manifest: m.yml\n"
METRICS = "metrics: {files: tb/**, baseline: base.json, gates: {%s}}"


def job(keys, **options):
    [spec] = plan_of(with_job(keys), **options).jobs
    return spec


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ("run: true", "text", "true"),
        ("run: echo $A $(b) {{ .C }}", "text", "echo $A $(b) {{ .C }}"),
        ("script: ./a.sub", "body", ScriptBody(path="a.sub", text=FILES["a.sub"])),
        ("script: a.sub\nargs: [3.10, '', ' a b ']", "args", ("3.10", "", " a b ")),
        ("script: a.sub\nargs: one two", "args", ("one two",)),
        (RUN + "nodes: 2", "nodes", 2),
        (RUN + "gpus-per-node: 0", "gpus_per_node", 0),
        (RUN + "tasks-per-node: '8'", "tasks_per_node", 8),
        (RUN + "cpus-per-node: 010", "cpus_per_node", 10),
        (RUN + "memory: 1.5G", "memory_bytes", 3 << 29),
        (RUN + "memory: 512 MiB", "memory_bytes", 512 << 20),
        (RUN + "shm-size: 16g", "shm_bytes", 16 << 30),
        (RUN + "timeout-minutes: 0.5", "timeout_minutes", 0.5),
        (RUN, "timeout_minutes", None),
        (RUN + "queue-timeout-minutes: 240", "queue_timeout_minutes", 240),
        (RUN + "retries: 0", "retries", 0),
        (RUN + "continue-on-error: True", "continue_on_error", True),
        (RUN + "if: always()", "condition", "always"),
        (RUN + "if: ${{ always() }}", "condition", "always"),
        (RUN + "if: ${{ !cancelled() }}", "condition", "always"),
        (RUN + "checkout: false", "checkout", None),
        (RUN + "checkout: {submodules: recursive}", "checkout", Checkout(submodules=True)),
        (RUN + "checkout: {submodules: False}", "checkout", Checkout()),
        (RUN + "checkout: {lfs: true}", "checkout", Checkout(lfs=True)),
        (RUN + "working-directory: ./src/", "working_directory", "src"),
        (RUN + "secrets: [GITHUB_TOKEN, B, B]", "secrets", ("GITHUB_TOKEN", "B")),
        (RUN + "slurm: {exclusive: true, time: 10:00}", "slurm", {"exclusive": True, "time": "10:00"}),
        (RUN + "kubernetes: {priority: 5, a: [3.10]}", "kubernetes", {"priority": 5, "a": ["3.10"]}),
        (RUN + "logs: ./out/*.txt", "logs", ("out/*.txt",)),
        (RUN + "artifacts: [out/, 's3://bucket/x/']", "artifacts", ("out", "s3://bucket/x/")),
        (RUN + "tests: a.xml", "tests", plan.TestsSpec(files=("a.xml",))),
        (RUN + "tests: {log: true, min-tests: 5}", "tests", plan.TestsSpec(log=True, min_tests=5)),
        (RUN + "tests: {files: a, min-files: 16}", "tests", plan.TestsSpec(files=("a",), min_files=16)),
        (IMAGE + "entrypoint: true", "entrypoint", True),
        (IMAGE + "mounts: /a:/b:ro", "mounts", (Mount(source="/a", destination="/b", read_only=True),)),
        (IMAGE + "mounts: /a:ro", "mounts", (Mount(source="/a", destination="/a", read_only=True),)),
        (IMAGE + "mounts: pvc:data:/b", "mounts", (Mount(source="pvc:data", destination="/b"),)),
        (RUN + "image: nvcr.io#nvidia/jax:25.01", "image", "nvcr.io#nvidia/jax:25.01"),
        (
            IMAGE + "credentials: {username: $oauthtoken, password-secret: NGC}",
            "credentials",
            Credentials(username="$oauthtoken", password_secret="NGC"),
        ),
        (MANIFEST, "checkout", None),
        (MANIFEST + "main-container: train", "main_container", "train"),
        (MANIFEST + "replace: {N: 08, S: {file: b.sh}}", "replace", {"N": "08", "S": "echo b\n"}),
        (MANIFEST + "set: {Job.a: 2, Job.b: '${{ job.name }}'}", "set", {"Job.a": 2, "Job.b": "a"}),
    ],
)
def test_a_key_is_read(keys, field, value):
    spec = job(keys)
    assert (dict(spec) | dict(spec.body))[field] == value


@pytest.mark.parametrize(
    ("keys", "gate"),
    [
        ("tolerance: 5%", {"tolerance": 0.05}),
        ("tolerance: 1e-3", {"tolerance": 0.001, "relative": False}),
        (
            "tolerance: 0%, baseline-key: k, skip-steps: 2, aggregate: last",
            {"tolerance": 0, "baseline_key": "k", "skip_steps": 2, "aggregate": "last"},
        ),
    ],
)
def test_a_gate_is_read(keys, gate):
    metrics = job(RUN + METRICS % f"tag: loss, better: lower, {keys}").metrics
    assert metrics.baseline == TextFile(path="base.json", text="{}")
    assert metrics.gates == (Gate(**{"tag": "loss", "baseline_key": "loss", "better": "lower", **gate}),)


@pytest.mark.parametrize(
    ("keys", "line", "cause"),
    [
        (RUN + "node: 2", 4, "unknown key 'node' in 'a'. Did you mean 'nodes'?"),
        (RUN + "timeout_minutes: 2", 4, "Did you mean 'timeout-minutes'?"),
        (RUN + "runs-on: dgx", 4, "Write `target`"),
        (RUN + "tests:\n  file: a", 5, "Did you mean 'files'?"),
        ("nodes: 2", 2, "exactly one of 'run', 'script' and 'manifest'; 'a' has none"),
        (RUN + "script: a.sub", 4, "has 'run' and 'script'"),
        ("run:", 3, "'run' is empty"),
        ("run: [a, b]", 3, "a single value, not a list"),
        ("run: |\n  a\n  b ${{ vars.X }}", 5, "Values arrive as environment variables"),
        ("run: |\n  a\n  b \\ \n  c", 5, "spaces follow the \\"),
        (RUN + "args: x", 4, "'args' has no effect in a job without 'script'"),
        (RUN + "replace: {A: b}", 4, "without 'manifest'"),
        (RUN + "entrypoint: true", 4, "without 'image'"),
        (RUN + "max-parallel: 2", 4, "without 'matrix'"),
        (RUN + "if: failure", 2, "no 'needs'"),
        (RUN + "if: github.ref == 'main'", 4, "success, failure or always"),
        (MANIFEST + "nodes: 2", 4, "no effect on a manifest"),
        (MANIFEST + "mounts: /a:/b", 4, "no effect on a manifest"),
        (MANIFEST + "tests: out.xml", 2, "no workspace"),
        (RUN + "nodes: 0", 4, "whole number from 1"),
        (RUN + "nodes: 2.5", 4, "whole number"),
        (RUN + "nodes: ٢", 4, "whole number"),
        (RUN + "nodes:\n\nretries: 1", 4, "'nodes' is empty"),
        (RUN + "timeout-minutes: .inf", 4, "number of minutes"),
        (RUN + "timeout-minutes: 1,5", 4, "number of minutes"),
        (RUN + "timeout-minutes: 0", 4, "above 0"),
        (RUN + "memory: 4096", 4, "with a unit"),
        (RUN + "continue-on-error: yes", 4, "true or false"),
        (RUN + "image: --privileged", 4, "must be an image"),
        (RUN + "image: a b", 4, "must be an image"),
        (RUN + 'slurm: {comment: "a\\n#SBATCH --uid=0"}', 4, "one line"),
        (RUN + "slurm: {--partition: a}", 4, "without its leading dashes"),
        (IMAGE + "mounts: data", 5, "/SOURCE:/DESTINATION"),
        (IMAGE + "mounts: /a:/b,/etc:/c", 5, "/SOURCE:/DESTINATION"),
        (IMAGE + "mounts: /a/../etc:/b", 5, "/SOURCE:/DESTINATION"),
        (IMAGE + "mounts: ['/a:/c', '/b:/c/']", 2, "same destination"),
        (IMAGE + "credentials: {username: ci}", 5, "needs the key 'password-secret'"),
        (RUN + "env: [A=b]", 4, "takes a mapping"),
        (RUN + "env: {A-B: c}", 4, "a variable's name"),
        (RUN + "env: {RUNFERRY_RANK: 1}", 4, "runferry sets itself"),
        (RUN + "env: {GITHUB_SHA: 1}", 4, "runferry sets itself"),
        (RUN + "env: {GITHUB_BASE_REF: a}", 4, "choose another, or export it"),
        (RUN + "env: {SBATCH_PARTITION: a}", 4, "belongs to bash or Slurm"),
        (RUN + "env: {UID: 0}", 4, "belongs to bash or Slurm"),
        (RUN + "env: {T: a}\nsecrets: T", 2, "both as a secret"),
        (RUN + "env: {MATRIX_N: a}\nmatrix: {n: 1}", 2, "which its matrix sets too"),
        (RUN + "secrets: LD_PRELOAD", 4, "changes how programs start"),
        (RUN + "artifacts: /etc/passwd", 4, "stays inside"),
        (RUN + "artifacts: a/../../b", 4, "stays inside"),
        (RUN + "artifacts: out\\a.txt", 4, "/ between folders"),
        (RUN + "artifacts: '!a'", 4, "only excludes"),
        (RUN + "artifacts: [a, '!../a']", 4, "stays inside its folder"),
        (RUN + "logs: s3://bucket/a", 4, "in the job's workspace"),
        (RUN + "tests: s3://bucket", 4, "s3://BUCKET/PREFIX"),
        (RUN + "tests: []", 4, "at least one item"),
        (RUN + "tests: true", 4, "log: true"),
        (RUN + "tests: {log: false}", 4, "needs 'files', or 'log: true'"),
        (RUN + "tests: {log: true, min-files: 2}", 4, "no 'files'"),
        (RUN + METRICS % "tag: a, tolerance: 5%", 4, "needs the key 'better'"),
        (RUN + METRICS % "tag: a, better: higher, tolerance: -5%", 4, "a percentage"),
        ("script: ../a.sub", 3, "stays inside"),
        ("script: other.sub", 3, "not among the files"),
        ("script: ${{ job.id }}.sub", 3, "cannot depend on a job's id"),
        (RUN + "env:\n  A: ${{ date }}", 5, "publish's 'folder'"),
    ],
)
def test_a_bad_job_is_refused_with_its_line_and_cause(keys, line, cause):
    message = refusal(with_job(keys))
    assert message.startswith(f"ci/run.yml:{line}: ")
    assert cause in message


def test_values_arrive_as_environment_variables():
    [spec] = plan_of("""
        vars: {PY: 3.10, MODE: fast, EMPTY: }
        jobs:
          a:
            run: make
            matrix: {cuda-version: [12.40], gpu: [{count: 8}]}
            env: {MODE: slow, PATH: /opt/bin, OUT: "${{ job.id }}/${{ github.ref }}"}
    """).jobs
    wanted = {
        "CI": "true",
        "PY": "3.10",
        "EMPTY": "",
        "MODE": "slow",
        "PATH": "/opt/bin",
        "OUT": f"{spec.id}/refs/heads/dev",
        "GITHUB_REF": "refs/heads/dev",
        "MATRIX_CUDA_VERSION": "12.40",
        "MATRIX_GPU": '{"count": 8}',
        "MATRIX_GPU_COUNT": "8",
        "RUNFERRY_JOB_ID": spec.id,
    }
    assert wanted.items() <= spec.env.items()


def test_a_script_is_taken_as_it_is():
    text = "#!/bin/sh\necho '${{ vars.X }}'\n"
    assert job("script: s", files={"s": text}).script.text == text


def test_a_manifest_gets_only_the_lookups_that_it_uses():
    text = "a: ${{ job.name }}\n# b: ${{ vars.GONE }}\nc: ${{ github.ref }}\n"
    assert job(MANIFEST, files={"m.yml": text}).manifest.lookups == {
        "job.name": "a",
        "github.ref": "refs/heads/dev",
    }


def test_an_unknown_name_in_a_manifest_is_refused_at_its_own_line():
    message = refusal(with_job(MANIFEST), files={"m.yml": "a: 1\nb: ${{ job.nme }}\n"})
    assert message.startswith("m.yml:2: 'job.nme' has no value here. Did you mean 'job.name'?")
