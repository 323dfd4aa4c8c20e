"""`runferry try --shell`, driven through a real terminal on each kind of target."""

import asyncio
import json
import os
import re
import signal
import termios
from contextlib import suppress

import pytest
import tomli_w

from runferry.cli.trial.config import read_plan
from runferry.cli.trial.shell import job_for_shell
from runferry.client.request.compose import Order
from runferry.errors import InputError
from tests.support.slurm import slurm, ssh_settings
from tests.support.stack import RUNFERRY
from tests.support.waiting import is_gone, until

UP, CONTROL_C = "\x1b[A", "\x03"
PROMPT = "(runferry)"
KINDS = [
    pytest.param("local", marks=pytest.mark.slow),
    pytest.param("slurm", marks=pytest.mark.slurm),
    pytest.param("ssh", marks=pytest.mark.slurm),
    pytest.param("kubernetes", marks=pytest.mark.kubernetes),
]


class Window:
    """A terminal in which `runferry try --shell` runs."""

    def __init__(self, folder, kind, target):
        self.folder, self.kind, self.target = folder, kind, target
        self.source, self.process = folder / "source", None
        self.source.mkdir()
        self._shown, self._seen = b"", 0

    async def open(self, run_file, *flags):
        (self.source / "ci.yml").write_text(json.dumps(run_file))
        config = {"targets": {"here": self.target, "other": {"kind": "local"}}}
        (self.folder / "config.toml").write_text(tomli_w.dumps(config))
        self.screen, terminal = os.openpty()
        termios.tcsetwinsize(terminal, (30, 100))
        env = {name: os.environ[name] for name in ("PATH", "SLURM_CONF") if name in os.environ}
        self.process = await asyncio.create_subprocess_exec(
            *("env", "--default-signal", "setsid", "--ctty", *RUNFERRY, "try", "ci.yml", "--shell"),
            *("--only=train", "--config=../config.toml", "--target=here", *flags),
            env=env | {"TERM": "xterm", "TOKEN": "hunter22", "XDG_CACHE_HOME": str(self.folder / "cache")},
            cwd=self.source,
            **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        )
        os.close(terminal)
        asyncio.get_running_loop().add_reader(self.screen, self._read)
        await self.expect(re.escape(PROMPT))

    def _read(self):
        try:
            self._shown += os.read(self.screen, 1 << 16)
        except OSError:
            asyncio.get_running_loop().remove_reader(self.screen)

    @property
    def text(self):
        return self._shown.decode(errors="replace")

    async def expect(self, pattern):
        found = await until(lambda: re.compile(pattern).search(self.text, self._seen), pattern, seconds=120)
        self._seen = found.end()
        return found

    async def type(self, keys, pattern):
        """The pattern must not match the echo of the keys."""
        os.write(self.screen, keys.encode())
        return await self.expect(pattern)

    def close(self):
        asyncio.get_running_loop().remove_reader(self.screen)
        with suppress(OSError):
            os.close(self.screen)
        self.screen = -1

    async def start_stray(self):
        found = await self.type(
            'nohup sleep 600 >/dev/null 2>&1 & echo "stray=$! job=${SLURM_JOB_ID:-0}"\r',
            r"stray=(\d+) job=(\d+)",
        )
        self._stray, self._job = found.groups()

    async def ended(self):
        """The exit code, once nothing is left. On Kubernetes, the fixture finds the namespace as it was."""
        async with asyncio.timeout(120):
            code = await self.process.wait()
        assert list(self.folder.glob("cache/runferry/try/*/*")) == []
        if self.kind != "kubernetes":
            await until(lambda: is_gone(self._stray))
        if "workspace" in self.target:
            assert (
                slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i", f"--jobs={self._job}") == ""
            )
            assert os.listdir(self.target["workspace"]) == []  # noqa: PTH208
        return code


@pytest.fixture
def target(request, kind):
    if kind in ("local", "kubernetes"):
        return request.getfixturevalue("k8s").settings() if kind == "kubernetes" else {"kind": "local"}
    over_ssh = ssh_settings() if kind == "ssh" else {}
    return {"kind": "slurm", "workspace": str(request.getfixturevalue("cluster_folder")), **over_ssh}


@pytest.fixture
async def window(tmp_path, kind, target):
    window = Window(tmp_path, kind, target)
    yield window
    print(window.text)
    if window.process.returncode is None:
        window.process.terminate()
        await window.process.wait()
    if window.screen >= 0:
        window.close()


@pytest.mark.parametrize("kind", KINDS)
async def test_the_shell_has_what_the_job_has_and_leaving_it_ends_the_job(window, kind):
    build = {"run": 'echo built >app; echo "size=7" >>"$GITHUB_OUTPUT"', "artifacts": "app"}
    train = {
        "needs": "build",
        "download": "build",
        "nodes": 2,
        "secrets": "TOKEN",
        "env": {"SIZE": "${{ needs.build.outputs.size }}"},
        "run": "cat <<END\nran with $SIZE é!\nEND\nfalse\necho not reached",
        "tests": "report.xml",
    }
    train |= {"gpus-per-node": 2} if kind in ("slurm", "ssh") else {}
    await window.open({"jobs": {"build": build, "train": train}}, "--secret=TOKEN")
    assert "ran with" not in window.text

    recall = (
        'sh -ec "$RUNFERRY_COMMANDS"' if kind == "kubernetes" else UP
    )  # the lab's BusyBox loads no history
    await window.type(f"{recall}\r", "ran with 7 é!")
    await window.type(
        'echo "$(cat app) $TOKEN $RUNFERRY_RANK/$RUNFERRY_NODES" $(ls -A)\r',
        "built hunter22 0/2 .git app ci.yml\r",
    )
    assert not re.search(r"\nnot reached", window.text)
    if "gpus-per-node" in train:
        await window.type("echo gpus=$CUDA_VISIBLE_DEVICES\r", r"gpus=\d,\d\r")

    await window.type("stty size\r", "30 100")
    termios.tcsetwinsize(window.screen, (40, 120))
    await window.type("until stty size | grep ^40; do sleep 0.1; done\r", "40 120")
    await window.type("sh -c 'echo answer=$((6 * 7)); exec sleep 600'\r", "answer=42")
    await window.type(CONTROL_C, re.escape(PROMPT))

    await window.start_stray()
    await window.type("exit 0\r", "train: success")
    assert await window.ended() == 0
    assert termios.tcgetattr(window.screen)[3] & termios.ECHO


@pytest.mark.parametrize("kind", KINDS)
async def test_losing_the_terminal_ends_the_job(window):
    await window.open({"jobs": {"train": {"run": "true"}}})
    await window.start_stray()
    window.close()
    assert await window.ended() in (1, 130)  # the shell's end may come before the cancel


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3]])
async def test_the_jobs_time_limit_holds(window):
    await window.open({"jobs": {"train": {"run": "true", "timeout-minutes": 0.5}}})
    await window.start_stray()
    await window.expect("train: timed out")
    assert await window.ended() == 1


@pytest.mark.parametrize("kind", [KINDS[2]])
async def test_on_slurm_the_job_ends_even_if_try_is_killed(window):
    await window.open({"jobs": {"train": {"run": "true"}}})
    job = (await window.type("echo job=$SLURM_JOB_ID\r", r"job=(\d+)"))[1]
    window.process.send_signal(signal.SIGKILL)
    await until(lambda: not slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i", f"--jobs={job}"))


@pytest.mark.parametrize("kind", [KINDS[1]])
async def test_a_script_keeps_its_sbatch_lines_and_its_srun_works(window):
    (window.source / "job.sub").write_text(
        '#!/bin/bash\n#SBATCH --nodes=2\nsrun echo "task got $1" | uniq -c\n'
    )
    await window.open({"jobs": {"train": {"script": "job.sub", "args": ["a b"]}}})
    await window.type(f"{UP}\r", "2 task got a b")
    await window.start_stray()
    await window.type("exit 3\r", "Exited with code 3")
    assert await window.ended() == 1


@pytest.mark.parametrize("kind", [KINDS[1]])
async def test_a_step_of_an_allocation_gets_its_own_gpus_and_its_image(window):
    train = {"allocation": "pool", "gpus-per-node": 1, "image": "a.io/b", "run": "true"}
    await window.open({"allocations": {"pool": {"nodes": 1, "gpus-per-node": 4}}, "jobs": {"train": train}})
    await window.type("echo $CUDA_VISIBLE_DEVICES $FAKE_PYXIS_container_image\r", r"[\r\n]\d a.io#b")
    await window.start_stray()
    await window.type("exit 0\r", "train: success")
    assert await window.ended() == 0


@pytest.mark.parametrize(
    ("jobs", "problem"),
    [
        (
            {"a": {"run": "x", "matrix": {"n": [1, 2]}}},
            "--shell takes one job. Name one with --only: a-1, a-2",
        ),
        ({"a": {"run": "x", "if": False}}, "--shell cannot be used with the job 'a'"),
        ({"a": {"run": "x"}, "b": {"run": "x", "needs": "a"}}, "--shell needs a terminal"),
    ],
)
def test_a_shell_needs_one_job_and_a_terminal(tmp_path, jobs, problem):
    (tmp_path / "ci.yml").write_text(json.dumps({"jobs": jobs}))
    with pytest.raises(InputError, match=problem):
        job_for_shell(read_plan(Order("ci.yml", tmp_path), None))
