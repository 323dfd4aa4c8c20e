"""Downloads against `cp -a`, and collecting against `ssh tar`: on real Slurm, with round trips of 100 ms."""

import itertools
import time

from bench.commands import run
from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import open_rig, time_of
from tests.support.waiting import until


def make(count, size):
    return f"mkdir out && head -c {count * size} /dev/urandom | split -a 4 -b {size} - out/f"


async def seconds_of(script):
    began = time.monotonic()
    await run("bash", "-eo", "pipefail", "-c", script)
    return time.monotonic() - began


class Runs:
    def __init__(self, rig, lab):
        self._rig, self._lab, self._jobs, self._numbers = rig, lab, 0, itertools.count(1)

    async def _run(self, jobs, number):
        await self._rig.post(
            f"request-{number}", {key: job | {"checkout": False} for key, job in jobs.items()}
        )
        self._jobs += len(jobs)
        await self._rig.logged("job.finished", self._jobs)
        await until(lambda: not any(self._rig.stored("findings.is_copy_due").values()), seconds=600)
        assert {each["conclusion"] for each in self._rig.events("job.finished")} == {"success"}

    async def _prepare(self, count, size):
        folder = self._lab.open_folder(f"run-{(number := next(self._numbers))}")
        await seconds_of(f"cd {folder}; {make(count, size)}")
        return number, folder

    async def download(self, count, size):
        """The seconds between two jobs' commands, and those of `cp -a`. With no files there is no download."""
        number, folder = await self._prepare(count, size)
        baseline = await seconds_of(f"cd {folder}; cp -a out copy")
        build = {"run": f"{make(count, size)}; date +%s.%N >{folder}/made", "artifacts": "out"}
        test = {"run": f"date +%s.%N >{folder}/got; test $(cat out/* | wc -c) = {count * size}"}
        test |= {"needs": "build", "download": "build"}
        if not count:
            build, test = (
                {"run": f"date +%s.%N >{folder}/made"},
                {"run": f"date +%s.%N >{folder}/got", "needs": "build"},
            )
        await self._run({"build": build, "test": test}, number)
        return float((folder / "got").read_text()) - float((folder / "made").read_text()), baseline

    async def collect(self, count, size):
        """The seconds from a job's end to its verdict, and those of `ssh tar`, which has to log in."""
        number, folder = await self._prepare(count, size)
        env = self._lab.env
        ssh = f"ssh -F none -i {env['LAB_SSH_KEY']} -o UserKnownHostsFile={env['LAB_SSH_KNOWN_HOSTS']}"
        ssh += f" -p {env['LAB_DISTANT_SSH_PORT']} {self._lab.user}@127.0.0.1"
        baseline = await seconds_of(f"cd {folder}; mkdir copy; {ssh} tar -C {folder} -c out | tar -C copy -x")
        await self._run({"build": {"run": make(count, size), "artifacts": "out"}}, number)
        ended, finished = (self._rig.events(name)[-1] for name in ("job.ended", "job.finished"))
        fetched = (self._rig.state_dir / "requests" / finished["request"]).glob("jobs/*/artifacts/out/*")
        assert sum(path.stat().st_size for path in fetched) == count * size
        return time_of(finished) - time_of(ended), baseline


async def measure(percent=100):
    async with open_lab() as lab, open_rig(lab.target(distant=True)) as rig:
        await rig.start()
        runs = Runs(rig, lab)
        least = min([(await runs.download(0, 1))[0] for _ in range(3)])
        for count, size in ((1, 5 * 10**6 * percent), (50 * percent, 1000)):
            seconds, baseline = await runs.download(count, size)
            note = f"{seconds:.1f} s between the jobs, {least:.1f} s with no download; cp -a {baseline:.2f} s"
            show(
                f"Download of {count:,} x {size:,} bytes, added", seconds - least, "s", 2 * baseline + 1, note
            )
        for count, size in ((percent, 200_000), (50 * percent, 1000), (1, 10**6 * percent)):
            seconds, baseline = await runs.collect(count, size)
            show(
                f"Collecting {count:,} x {size:,} bytes",
                seconds,
                "s",
                2 * baseline + 1,
                f"ssh tar {baseline:.2f} s",
            )


if __name__ == "__main__":
    main(measure)
