"""What a changed line costs on real Slurm, over SSH with round trips of 100 ms, and the memory of `try`."""

import asyncio
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.commands import run
from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import open_rig
from tests.support.checkout import commit_all
from tests.support.stack import RUNFERRY

FILE_BYTES = 500_000
MAX_KB, MAX_DELAY_SECONDS, MAX_TRY_MB = 100, 3, 250
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def large_files(megabytes):
    return {f"data/{number}": os.urandom(FILE_BYTES) for number in range(megabytes * 10**6 // FILE_BYTES)}


class Requests:
    def __init__(self, rig, lab):
        self._rig, self._lab, self._marks, self._count = rig, lab, lab.open_folder("marks"), 0

    async def sent(self):
        """All bytes that the daemon's open connections have sent, its polls and the jobs' scripts among them."""
        sockets = await run("ss", "-Htin", f"dport = :{self._lab.env['LAB_DISTANT_SSH_PORT']}")
        return sum(map(int, re.findall(r"bytes_acked:(\d+)", sockets)))

    async def run(self, repo, at_once=1):
        """The seconds until the first job's first command, and the bytes sent until the last verdict."""
        before, first = await self.sent(), self._count
        self._count += at_once
        began = time.time()
        for number in range(first, self._count):
            job = {"run": f"date +%s.%N >{self._marks}/{number}; test $(git rev-parse HEAD) = {repo.sha}"}
            await self._rig.post(f"request-{number}", {"job": job}, repo)
        await self._rig.logged("job.finished", self._count)
        sent = await self.sent() - before
        assert {each["conclusion"] for each in self._rig.events("job.finished")} == {"success"}
        return float((self._marks / str(first)).read_text()) - began, sent

    async def after_changes(self, repo, samples):
        await self.run(repo)
        figures = []
        for number in range(samples):
            repo.commit({"README.md": f"Change {number}\n"})
            figures.append(await self.run(repo))
        return [statistics.median(column) for column in zip(*figures, strict=True)]


async def changed_line(megabytes, files, samples):
    contents = {
        f"{megabytes} MB": large_files(megabytes),
        f"{files:,} files": {f"src/{n // 100}/{n}.c": os.urandom(1000).hex("\n", 40) for n in range(files)},
    }
    async with open_lab() as lab, open_rig(lab.target(distant=True)) as rig:
        add = rig.github.add_repository  # before the daemon lists them
        repos = {title: add(f"sandbox/{title[-2:]}", content) for title, content in contents.items()}
        new = add("sandbox/new", large_files(20))
        await rig.start()
        requests = Requests(rig, lab)
        empty_seconds, empty_bytes = await requests.after_changes(rig.github.repo, samples)
        for title, repo in repos.items():
            seconds, sent = await requests.after_changes(repo, samples)
            title = f"One changed line in a repository of {title}"
            show(f"{title}, sent", sent / 1000, "kB", MAX_KB, f"{empty_bytes / 1000:.0f} for an empty one")
            note = f"{seconds:.1f} s against {empty_seconds:.1f} s, medians of {samples}"
            show(f"{title}, first command later by", seconds - empty_seconds, "s", MAX_DELAY_SECONDS, note)
        _, sent = await requests.run(new, at_once=8)
        show("Eight requests of one new commit of 20 MB, sent", sent / 20e6, "times", 1.1)


def try_megabytes(megabytes):
    """Of the largest process, which may be one of git's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        for path, content in large_files(megabytes).items():
            (folder / path).write_bytes(content)
        (folder / "run.yml").write_text("jobs: {job: {run: test -s data/0}}")
        commit_all(folder)
        # A child's peak begins at the size of the process that started it, so a small one does that.
        command = [sys.executable, "-c", PEAK, *RUNFERRY, "try", "run.yml"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return int(done.stdout.split()[-1]) * 1024 / 1e6


async def measure(megabytes=200, files=20_000, samples=3):
    peak = await asyncio.to_thread(try_megabytes, megabytes)
    show(f"`try` on a repository of {megabytes} MB", peak, "MB", MAX_TRY_MB)
    await changed_line(megabytes, files, samples)


if __name__ == "__main__":
    main(measure)
