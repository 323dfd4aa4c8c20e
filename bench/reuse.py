"""The GPU-seconds of one change, as Slurm accounts them, with and without `reuse`.

The change is tested on its pull request, where one test is flaky and the workflow is re-run, then in the merge
queue, and then on main. The pipeline is a build, one-GPU tests and a report.
"""

import asyncio
import json
import re
import sys

from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import matrix, open_rig

TARGET_PERCENT = 30


def run_file(reuse, tests, seconds, folder):
    test = f'sleep {seconds}; test "$MATRIX_N" != 0 || ! mkdir {folder}/failed-once 2>/dev/null'
    jobs = {
        "build": {"run": f"sleep {seconds}"},
        "test": matrix(tests, needs="build", run=test) | {"gpus-per-node": 1},
        "report": {"needs": "test", "run": "true"},
    }
    return json.dumps({"name": "ci", "defaults": {"reuse": reuse}, "jobs": jobs})


async def land_a_change(rig, text):
    github, repo = rig.github, rig.github.repo
    pull = github.open_pull(changes={"model.py": "changed"})
    failed = await rig.run(text, job=github.start_job(pull=pull))
    again = await rig.run(text, job=failed.ci_job.run.rerun())
    queue = f"gh-readonly-queue/main/pr-{pull.number}"
    repo.commit(pull.changes, branch=queue)
    queued = await rig.run(text, job=github.start_job(event="merge_group", ref=queue))
    pull.close(merged=True)
    merged = await rig.run(text)
    clients = (failed, again, queued, merged)
    if [each.code for each in clients] != [1, 0, 0, 0]:
        sys.exit("\n".join(each.output for each in clients))


async def gpu_seconds(lab, jobs):
    """Of all jobs so far, once the accounting has the ends of that many."""
    async with asyncio.timeout(60):
        while True:
            listing = await lab.slurm("sacct", "-aXnP", "-S", "now-1day", "-o", "End,ElapsedRaw,AllocTRES")
            ended = [line.split("|") for line in listing.split() if line[0].isdigit()]
            if len(ended) >= jobs:
                break
            await asyncio.sleep(1)
    return sum(
        int(seconds) * int(gpus) for _, seconds, tres in ended for gpus in re.findall(r"gpu=(\d+)", tres)
    )


async def measure(tests=20, seconds=5):
    totals, submitted = [], 0
    async with open_lab() as lab:
        for name, reuse in (("plain", False), ("reusing", True)):
            async with open_rig(lab.target(workspace=f"{lab.env['LAB_HOME']}/{name}")) as rig:
                await land_a_change(rig, run_file(reuse, tests, seconds, lab.open_folder(name)))
                submitted += len(rig.events("job.submitted"))
            totals.append(await gpu_seconds(lab, submitted) - sum(totals))
    plain, reusing = totals
    note = f"{reusing:,} against {plain:,}"
    show("GPU-seconds with `reuse`, of those without", 100 * reusing / plain, "%", TARGET_PERCENT, note)


if __name__ == "__main__":
    main(measure)
