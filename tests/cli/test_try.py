"""`runferry try` as a process, with the real daemon and real targets."""

import asyncio
import json
import os
import re
import signal
import socket
from itertools import count

import aiohttp
import pytest
import tomli_w

from runferry.cli.trial.config import read_plan
from runferry.client.request.compose import Order
from runferry.errors import InputError
from tests.support import kubernetes
from tests.support.slurm import slurm, ssh_settings
from tests.support.stack import RUNFERRY, Process
from tests.support.waiting import is_gone, until

SLEEPER = 'jobs: {sleeper: {run: "echo started ${SLURM_JOB_ID:-$$}; exec sleep 600"}}'


class Trials:
    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source"
        self.source.mkdir()
        self.processes, self.numbers = [], count()

    def start(self, run_file, *flags, **env):
        number = next(self.numbers)
        (self.source / f"{number}.yml").write_text(run_file)
        outer = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        env = outer | {"XDG_CACHE_HOME": str(self.folder / "cache")} | env
        arguments = ["try", f"{number}.yml", "--out", "out", *flags]
        self.processes.append(Process(self.folder / f"trial-{number}", arguments, env, self.source))
        return self.processes[-1]

    async def start_sleeper(self, *flags):
        trial = self.start(SLEEPER, *flags)
        await until(lambda: "| started " in trial.stdout or trial.code is not None)
        return trial, trial.stdout.partition("| started ")[2].split()[0]

    @property
    def left(self):
        return list(self.folder.glob("cache/runferry/try/*/*"))


@pytest.fixture
async def trials(tmp_path):
    trials = Trials(tmp_path)
    yield trials
    for process in trials.processes:
        process.signal(signal.SIGTERM)
        await process.ended()
        print(process.output)


EVERYTHING = """\
vars: {IMAGE: "127.0.0.1:1/acme/jax:new"}
jobs:
  long:
    target: dgx
    secrets: TOKEN
    run: echo "$TOKEN has ${#TOKEN}" *.txt; seq 50000; printf 'no line end'; echo kept >result.bin
    artifacts: result.bin
  broken: {target: eks, needs: long, run: exit 3}
on-success:
  promote: {image: IMAGE, tags: [verified]}
on-failure:
  bisect: {image: IMAGE, good: verified, tags: "nightly-*"}
"""


async def test_a_trial_needs_no_set_up_and_leaves_only_its_results(trials):
    for name, text in {".gitignore": "ignored.txt", "ignored.txt": "", "seen.txt": ""}.items():
        (trials.source / name).write_text(text)
    with socket.socket() as proxy:  # it refuses every connection
        proxy.bind(("127.0.0.1", 0))
        env = {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "", "NO_PROXY": ""}
        trial = await trials.start(
            EVERYTHING, "--secret", "TOKEN", "--queue", "q", TOKEN="hunter22", **env
        ).ended()
    assert (trial.code, trial.stderr) == (1, "")
    expected = ["*** has 8 seen.txt", *map(str, range(1, 50001)), "no line end"]
    assert [line[7:] for line in trial.stdout.splitlines() if line.startswith("long | ")] == expected
    out = trials.source / "out"
    assert (out / "long/log.txt").read_text().splitlines() == expected
    assert (out / "long/artifacts/result.bin").read_text() == "kept\n"
    assert json.loads((out / "broken/status.json").read_text())["exitcode"] == "3"
    assert "promote: skipped" in trial.stdout and "bisect: skipped" in trial.stdout
    assert "the daemon reports" not in trial.stdout
    assert trials.left == []


@pytest.mark.slow
async def test_a_trial_removes_a_killed_ones_job_and_on_a_signal_its_own(trials):
    killed, orphan = await trials.start_sleeper()
    killed.kill()
    assert not is_gone(orphan)
    trial, own = await trials.start_sleeper()
    await until(lambda: is_gone(orphan))
    trial.signal(signal.SIGINT)
    assert (await trial.ended()).code == 130
    assert is_gone(own)
    assert json.loads((trials.source / "out/result.json").read_text())["jobs"][0]["conclusion"] == "cancelled"
    assert trials.left == []


@pytest.mark.slurm
async def test_on_slurm_a_live_trial_is_left_alone_and_a_killed_one_is_not(trials, cluster_folder):
    def state(job):
        return slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    config = trials.folder / "cluster.toml"
    target = {"kind": "slurm", "workspace": str(cluster_folder), **ssh_settings()}
    config.write_text(tomli_w.dumps({"targets": {"dgx": target}}))
    first, job = await trials.start_sleeper("--config", config)
    quick = "jobs: {quick: {run: 'true'}}"
    assert (await trials.start(quick, "--config", config, "--detach").ended()).code == 0
    assert state(job) == "RUNNING"
    first.kill()
    assert "a killed trial" in (await trials.start(quick).ended()).stdout
    assert state(job) == "CANCELLED"
    assert trials.left == list(cluster_folder.iterdir()) == []


@pytest.mark.slurm
async def test_on_slurm_the_bundled_example_shares_an_allocation(trials, cluster_folder):
    config = trials.folder / "cluster.toml"
    config.write_text(
        tomli_w.dumps({"targets": {"dgx": {"kind": "slurm", "workspace": str(cluster_folder)}}})
    )
    env = {name: os.environ[name] for name in ("PATH", "SLURM_CONF")} | {"HOME": str(trials.folder)}
    trial = Process(
        trials.folder / "example", ["try", "--config", config, "--out", "out"], env, trials.source
    )
    trials.processes.append(trial)
    assert (await trial.ended()).code == 0
    jobs = json.loads((trials.source / "out/result.json").read_text())["jobs"]
    assert len({job["native_id"] for job in jobs}) == len(jobs) - 2
    assert "rank 1: step 3: loss is NaN" in trial.stdout


@pytest.mark.kubernetes
@pytest.mark.s3
async def test_with_kubernetes_and_real_storage_a_killed_trial_is_cleared_too(k8s, bucket, trials):
    config = trials.folder / "cluster.toml"
    config.write_text(tomli_w.dumps({"targets": {"eks": k8s.settings()}, "storage": bucket.config}))
    killed, _ = await trials.start_sleeper("--config", config)
    killed.kill()
    (trials.source / "job.yml").write_text(json.dumps(kubernetes.job("seq 300")))
    trial = await trials.start("jobs: {te: {manifest: job.yml}}", "--config", config).ended()
    assert trial.code == 0
    assert (trials.source / "out/te/log.txt").read_text().count("\n") == 300
    assert all(key.startswith("runferry/try/") for key in bucket.stored())
    assert trials.left == []  # and the fixture finds the namespace as it was


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param("workspace", "Not a directory", marks=pytest.mark.slow),
        pytest.param("host key", "ssh-keyscan", marks=pytest.mark.slurm),
        pytest.param("namespace", "no-such-namespace", marks=pytest.mark.kubernetes),
    ],
)
async def test_a_target_that_never_worked_ends_the_trial_unless_no_job_needs_it(trials, fault, words):
    (empty := trials.folder / "empty").touch()
    if fault == "workspace":
        target = {"kind": "local", "workspace": str(empty / "ci")}
    elif fault == "host key":
        target = {"kind": "slurm", "workspace": "/ci", **ssh_settings(), "known_hosts_file": str(empty)}
    else:
        target = {
            "kind": "kubernetes",
            "namespace": words,
            "kubeconfig": kubernetes.LAB["K8S_LAB_ADMIN_KUBECONFIG"],
        }
        target["default_image"] = kubernetes.IMAGE
    config = trials.folder / "cluster.toml"
    config.write_text(tomli_w.dumps({"targets": {"bad": target, "good": {"kind": "local"}}}))

    trial = await trials.start("jobs: {a: {run: 'true', target: bad}}", "--config", config).ended()

    assert trial.code == 3 and "bad cannot be used" in trial.stderr and words in trial.stderr
    assert trials.left == []
    if fault == "workspace":
        spared = "jobs: {a: {run: sleep 1, target: good}, b: {run: x, target: bad, if: false}}"
        assert (await trials.start(spared, "--config", config).ended()).code == 0


def test_a_manifest_needs_a_kubernetes_target(tmp_path):
    (tmp_path / "ci.yml").write_text("jobs:\n  te:\n    manifest: job.yml\n")
    (tmp_path / "job.yml").write_text("kind: Job\n")
    with pytest.raises(InputError, match=r"ci\.yml:2: .* only Kubernetes can run"):
        read_plan(Order("ci.yml", tmp_path), None)


def test_a_manifest_that_is_left_out_needs_no_kubernetes(tmp_path):
    (tmp_path / "ci.yml").write_text("jobs:\n  te: {manifest: job.yml, if: false}\n  unit: {run: 'true'}\n")
    (tmp_path / "job.yml").write_text("kind: Job\n")
    plan = read_plan(Order("ci.yml", tmp_path), None)
    assert [bool(job.left_out) for job in plan.jobs] == [True, False]


@pytest.mark.slow
async def test_the_page_shows_the_verdict_and_stays_until_a_signal(trials):
    trial = trials.start("jobs: {broken: {run: echo the-cause; exit 3}}", "--web")
    await until(lambda: "the checks stay" in trial.stdout or trial.code is not None, seconds=120)
    stays = re.search(r"the checks stay at (\S+)", trial.stdout)
    plain = stays[1].partition("?")[0]
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        pages = [await (await session.get(url)).text() for url in (plain, f"{plain}?key=x", stays[1], plain)]
    assert ["broken" in page for page in pages] == [False, False, True, True]
    assert trials.left == []
    trial.signal(signal.SIGINT)
    assert ((await trial.ended()).code, trial.stderr) == (1, "")


@pytest.mark.slow
async def test_a_closed_terminal_cancels_the_jobs(trials):
    pid_file = trials.folder / "pid"
    (trials.source / "ci.yml").write_text(f"jobs: {{a: {{run: 'echo $$ >{pid_file}; exec sleep 600'}}}}")
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "XDG_CACHE_HOME": str(trials.folder / "cache")}
    window, terminal = os.openpty()
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", *RUNFERRY, "try", "ci.yml"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = await asyncio.create_subprocess_exec(*command, env=env, cwd=trials.source, **streams)
    os.close(terminal)
    loop = asyncio.get_running_loop()
    loop.add_reader(window, os.read, window, 1 << 16)
    try:
        job = await until(lambda: pid_file.exists() and pid_file.read_text().strip(), seconds=120)
    finally:
        loop.remove_reader(window)
        os.close(window)
    assert await process.wait() == 130
    assert is_gone(job)
    assert trials.left == []


@pytest.mark.slow
async def test_target_is_for_the_jobs_that_name_none_and_a_local_one_says_what_it_ignores(trials):
    config = trials.folder / "site.toml"
    targets = {name: {"kind": "local", "setup": [f"echo on {name}"]} for name in ("dgx", "quarantine")}
    config.write_text(tomli_w.dumps({"targets": targets}))
    run_file = "jobs: {a: {run: 'true', nodes: 2, gpus-per-node: 8}, b: {run: 'true', target: quarantine}}"
    undecided = await trials.start(run_file, "--config", config).ended()
    assert undecided.code == 2 and "Give --target: dgx, quarantine." in undecided.stderr
    misspelt = await trials.start(run_file, "--config", config, "--target", "dxg").ended()
    assert misspelt.code == 2 and "no target 'dxg'" in misspelt.stderr

    trial = await trials.start(run_file, "--config", config, "--target", "dgx").ended()
    assert trial.code == 0 and "a | on dgx" in trial.stdout and "b | on quarantine" in trial.stdout
    assert "reserves no GPU" in trial.stdout and "the tasks of all 2 ran on this machine" in trial.stdout
