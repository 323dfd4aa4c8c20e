"""An hour of GitHub's limits: the real daemon and the sandbox on virtual time, with a simulated target."""

import asyncio
from collections import Counter
from functools import partial

from bench.figures import main, show, show_delays
from bench.rig import matrix
from bench.shown import Lines, Verdicts
from tests.support.simulation.world import simulate

REQUESTS = 10


async def busy_logs(jobs, minutes, world):
    """Every job writes a line a second."""
    world.github.options.checks_are_content = False
    seconds, world.config["targets"]["dgx"]["max_jobs"] = 60 * minutes, jobs

    def written_at(check, number):
        mark = check.text[-300:].rpartition(" line ")[0].rpartition("\n")[2]
        return world.cluster.by_mark[mark].starts_at + number + 1

    lines = Lines(world.github, written_at)
    world.start()
    posted = await world.post({"job": matrix(jobs, SECONDS=seconds, LINES=seconds)})
    await posted.ended(seconds + 600)
    await asyncio.sleep(120)
    title = f"{jobs} busy jobs for {minutes} virtual minutes"
    show_delays(f"{title}: log line to check", [delay for _, delay in lines.delays], 15)
    show(f"{title}: lines that no check reached", jobs * seconds - len(lines.delays), "", 0)
    show(f"{title}: calls that GitHub refused", world.github.limits.refusals, "", 0)


async def every_write_counts(jobs, world):
    """Jobs take 5 to 14 minutes, and one in ten fails."""
    world.github.options.every_write_is_content = True
    world.config["targets"]["dgx"]["max_jobs"], each = jobs, jobs // REQUESTS
    verdicts, posted = Verdicts(world.github), []
    world.start()
    for number in range(REQUESTS):
        seconds = 300 + 60 * number
        work = {"SECONDS": seconds, "LINES": seconds // 30}
        mix = {
            f"pass{number}": matrix(each - each // 10, **work),
            f"fail{number}": matrix(each // 10, EXIT=1, **work),
        }
        posted.append(await world.post(mix))
    for request in posted:
        await request.ended(3 * 3600)
    shown = Counter((name[:4], job.conclusion) for each in posted for name, job in each.jobs.items())
    title = f"{jobs:,} jobs, every write counted as content, virtual time"
    wrong = jobs - shown["pass", "success"] - shown["fail", "failure"]
    note = f"GitHub refused {world.github.limits.refusals} writes"
    show(f"{title}: verdicts wrong or not shown", wrong, "", 0, note)
    names = {job.attempts[-1].mark: job.spec.name for request in world.stored() for job in request.jobs}
    delays = [verdicts.times()[names[run.mark]] - run.ends_at for run in world.cluster.runs]
    show_delays(f"{title}: job end to verdict", delays)


def measure(busy=100, minutes=60, jobs=1000):
    if jobs:
        simulate(partial(every_write_counts, jobs))
    if busy:
        simulate(partial(busy_logs, busy, minutes))


if __name__ == "__main__":
    main(measure)
