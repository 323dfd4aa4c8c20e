"""How long each command takes, from the start of its process to its end, on a small and on a large input.

The operator's commands run beside a daemon whose jobs are running on real Slurm, over SSH with round trips of 100 ms.
"""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench.figures import main, show
from bench.lab import open_lab
from bench.results import write_report
from bench.rig import FOREVER, matrix, open_rig
from tests.support.checkout import commit_all
from tests.support.stack import RUNFERRY
from tests.support.waiting import until


class Size(NamedTuple):
    jobs: int  # that are checked, and that are running
    tried_jobs: int
    files: int  # in the repository of `try`, and in the cache
    cases: int
    log_megabytes: int

    def __str__(self):
        return "large" if self.jobs > 1 else "small"


SMALL = Size(jobs=1, tried_jobs=1, files=1, cases=10, log_megabytes=0)
LARGE = Size(jobs=250, tried_jobs=50, files=20_000, cases=200_000, log_megabytes=100)


async def timed(title, size, *arguments, cwd="/", env=None, codes=(0,)):
    def run():
        began, used = time.perf_counter(), sum(os.times()[2:4])
        done = subprocess.run(
            [*RUNFERRY, *arguments],
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        assert done.returncode in codes, done
        return time.perf_counter() - began, sum(os.times()[2:4]) - used

    seconds, cpu = await asyncio.to_thread(run)
    show(f"`{title}`, {size}", seconds, "s", note=f"{cpu:.2f} s of CPU")


def pipeline(jobs):
    tests = matrix(jobs, workspace="build", run="test -e built", **{"gpus-per-node": 1})
    return json.dumps({"jobs": {"build": {"run": "touch built"}, "test": tests}})


async def without_a_daemon(size, folder):
    for number in range(size.files):
        (folder / str(number // 100)).mkdir(exist_ok=True)
        (folder / f"{number // 100}/{number}.c").write_text(f"int f{number};\n")
    (folder / "checked.yml").write_text(pipeline(size.jobs))
    (folder / "tried.yml").write_text(pipeline(size.tried_jobs))
    commit_all(folder)
    await timed("check", size, "check", "checked.yml", cwd=folder)
    await timed("try", size, "try", "tried.yml", cwd=folder)
    write_report(folder / "report.xml", size.cases)
    await timed("results", size, "results", "report.xml", cwd=folder, codes=(0, 1))


async def followed(title, size, client):
    began = time.perf_counter()
    assert (await client.ended(seconds=600)).code == 0, client.output
    show(f"`{title}`, {size}", time.perf_counter() - began, "s")


async def beside_a_daemon(size, lab):
    target = lab.target(distant=True, max_jobs=size.jobs + 1, workspace=f"{lab.env['LAB_HOME']}/{size}")
    async with open_rig(target) as rig:
        await rig.start()
        prints = f"head -c {size.log_megabytes * 750_000 + 100} /dev/urandom | base64"
        fills = f'cd "$RUNFERRY_CACHE"; seq {size.files} | xargs touch'
        ended = await rig.post("ended", {"printer": {"run": f"{fills}; {prints}"}})
        await rig.logged("request.finished", 1)
        await followed("wait", size, rig.client("wait", ended.id))
        run_file = json.dumps({"name": "running", "jobs": {"job": matrix(size.jobs, run=FOREVER)}})
        await followed("submit --detach", size, rig.submit(run_file, "--detach"))
        await until(lambda: [*rig.stored("phase").values()].count("running") == size.jobs, seconds=120)
        for command in (
            "status", "list", "logs printer", "logs printer --tail 10", "cache", "sweep --dry-run", "doctor",
            "avoid n4", "avoid n4 --undo", "drain", "drain --undo", "reload", "rotate-key",
            "cancel running --wait", "cache --clear sandbox/repo",
        ):  # fmt: skip
            codes = (0, 3) if command == "doctor" else (0,)  # the rig has no keep-alive, and runs as root
            await timed(command, size, *command.split(), "--config", rig.config_file, codes=codes)


async def measure():
    with tempfile.TemporaryDirectory() as home:
        for flag in ("--help", "--version"):
            await timed(flag, SMALL, flag)
        flags = ("--repo=acme/jax", "--local", "--no-kubernetes", "--jobs-share-my-account")
        await timed("init", SMALL, "init", *flags, env={"HOME": home})
    for size in (SMALL, LARGE):
        with tempfile.TemporaryDirectory() as folder:
            await without_a_daemon(size, Path(folder))
    async with open_lab() as lab:
        for size in (SMALL, LARGE):
            await beside_a_daemon(size, lab)


if __name__ == "__main__":
    main(measure)
