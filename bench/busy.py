"""Busy repositories under GitHub's limits: real clients, the real daemon and the sandbox on virtual time.

Each request has 20 jobs of 1 to 5 minutes, of which 3% fail. Half of the requests are superseded by a second push:
alternately the workflow is cancelled, or the run file's `concurrency` does it.
"""

import asyncio
import gc
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from random import Random
from unittest import mock

from bench.figures import main, show, show_delays
from runferry.client.api import CallerApi
from runferry.client.caller import find_caller
from runferry.client.output.view import View
from runferry.client.request.compose import Order
from runferry.client.session import Session, Surroundings
from runferry.errors import RunferryError
from runferry.github import api as daemon_api
from runferry.github.transport import CONTENT_NOTICE
from runferry.model.protocol.reply import decode_reply
from tests.support.simulation.world import Wire, simulate

JOBS, FAILING, HOUR = 20, 0.03, 3600
LONG_WAIT_SECONDS = 90  # a client that waits this long for its acceptance must have been told why


class Notes(View):
    """Keeps only when the client said that it was accepted, and whether it named the limit."""

    def __init__(self, now):
        super().__init__()
        self.now, self.accepted_at, self.named_the_limit = now, None, False

    def write(self, text):
        self.named_the_limit |= CONTENT_NOTICE in text
        if text.startswith("runferry: accepted"):
            self.accepted_at = self.now()


@dataclass
class Push:
    """One request, as its client and the cluster saw it."""

    number: int
    began_at: float
    view: Notes
    is_superseded: bool
    signalled: asyncio.Event = field(default_factory=asyncio.Event)
    request: str = ""
    ended_at: float = math.inf
    code: int | None = None
    error: str = ""
    runs: list = field(default_factory=list)

    @property
    def has_failed(self):
        """Whether the client ended with an error, or with another verdict than its jobs earned."""
        if self.error or self.is_superseded:
            return bool(self.error)
        return len(self.runs) != JOBS or self.code != (not all(run.passes for run in self.runs))

    @property
    def lost_jobs(self):
        is_expected = self.is_superseded and not self.error
        return 0 if is_expected else sum(run.was_cancelled for run in self.runs)


class Traffic:
    """Pushes to pull requests at random moments, each with a client of its own."""

    def __init__(self, world, repositories, counted, latency):
        self.world, self.pushes, self.dice = world, [], Random(1)
        github = world.github
        github.options.checks_are_content, github.options.latency_seconds = counted, latency
        github.options.latency_is_cpu = True
        self.repos = [github.repo, *(github.add_repository(f"sandbox/r{n}") for n in range(1, repositories))]
        world.config["targets"]["dgx"]["max_jobs"] = 10_000
        world.config["housekeeping"] = {}
        world.policy["events"] = ["pull_request"]

    async def run(self, an_hour, minutes):
        world, dice = self.world, self.dice
        world.start()
        await asyncio.sleep(30)
        self.began_at = world.now()
        async with asyncio.TaskGroup() as self._tasks:
            for number in range(an_hour * minutes // 120):
                hour = number // (an_hour // 2)
                at = dice.uniform(hour * HOUR, min((hour + 1) * HOUR, minutes * 60))
                self._tasks.create_task(self._pull_request(number, at, Random(number)))
        await asyncio.sleep(130)  # in which the last failed jobs may get their checks
        for run in world.cluster.runs:
            self.pushes[int(run.env["PUSH"])].runs.append(run)

    async def _pull_request(self, number, at, dice):
        await asyncio.sleep(at)
        pull = self.world.github.open_pull(dice.choice(self.repos), {"n": f"{number}"}, branch=f"b{number}")
        first, ci_job = self._push(pull, number, dice, is_superseded=True)
        await asyncio.sleep(dice.uniform(20, 120))
        if number % 2:
            first.signalled.set()
            ci_job.run.cancel()
        pull.push({"n": "again"})
        self._push(pull, number, dice, is_superseded=False)

    def _push(self, pull, group, dice, is_superseded):
        world = self.world
        push = Push(len(self.pushes), world.now(), Notes(world.now), is_superseded)
        self.pushes.append(push)
        jobs = {}
        for number in range(JOBS):
            seconds = dice.randint(60, 300)
            env = {"PUSH": push.number, "SECONDS": seconds, "LINES": seconds // 30}
            jobs[f"j{number}"] = {"run": "true", "env": env | {"EXIT": int(dice.random() < FAILING)}}
        text = json.dumps({"name": "ci", "concurrency": f"pull-{group}", "jobs": jobs})
        ci_job = world.github.start_job(pull=pull)
        self._tasks.create_task(self._submit(push, ci_job, Order("ci.yml", world.folder, text=text)))
        return push, ci_job

    async def _submit(self, push, ci_job, order):
        world, env = self.world, ci_job.env
        api = CallerApi(find_caller(env, None), Wire(world.github), world.now, push.view.say)
        session = Session(api, None, Surroundings(env, push.view, signalled=push.signalled))
        try:
            push.code = await session.submit(order)
        except RunferryError as error:
            push.error = str(error)
        push.request, push.ended_at = session.request, world.now()
        ci_job.end("success" if push.code == 0 else "failure")


def show_service(title, pushes):
    show(
        f"{title}: clients that failed", sum(push.has_failed for push in pushes), "", 0, f"of {len(pushes):,}"
    )
    whole = [push for push in pushes if push.runs and not push.is_superseded and not push.error]
    delays = [push.ended_at - max(run.ends_at for run in push.runs) for push in whole]
    show_delays(f"{title}: last job's end to the client's exit", delays, 10)


def show_lost(title, traffic):
    world = traffic.world
    note = f"of {len(world.cluster.runs):,}; GitHub refused {world.github.limits.refusals} calls or writes"
    show(f"{title}: running jobs lost", sum(push.lost_jobs for push in traffic.pushes), "", 0, note)


def show_checks(title, world, pushes, conclusion, at_most=None):
    """The share of the jobs with that conclusion in their summary that have no check of their own."""
    checks = defaultdict(list)
    for check in world.github.checks():
        checks[check.external_id.partition("/")[0]].append(check)
    jobs = shown = 0
    for check in (check for push in pushes for check in checks[push.request]):
        if "/" in check.external_id:
            shown += check.conclusion == conclusion
        else:
            jobs += sum(job.conclusion == conclusion for job in decode_reply(check.text).jobs)
    missing = 100 * (1 - shown / max(jobs, 1))
    show(f"{title}: jobs with the conclusion {conclusion} and no check", missing, "%", at_most, f"n={jobs:,}")


async def not_counted(minutes, world):
    title, traffic = "Not counted, 400 an hour", Traffic(world, 10, counted=False, latency=0.1)
    await traffic.run(400, minutes)
    show_service(title, traffic.pushes)
    show_lost(title, traffic)
    show_checks(title, world, traffic.pushes, "failure")
    show_checks(title, world, traffic.pushes, "success")


async def counted(minutes, world):
    title, traffic = "Counted, 120 an hour", Traffic(world, 10, counted=True, latency=0.1)
    await traffic.run(120, minutes)
    show_lost(title, traffic)
    first = [push for push in traffic.pushes if push.began_at < traffic.began_at + HOUR]
    show(
        f"{title}, first hour: clients that failed",
        sum(push.has_failed for push in first),
        note=f"of {len(first)}",
    )
    if later := traffic.pushes[len(first) :]:
        show_service(f"{title}, from the second hour", later)
        show_checks(f"{title}, from the second hour", world, later, "failure", 10)


async def overloaded(minutes, world):
    title, traffic = "Counted, 400 an hour", Traffic(world, 10, counted=True, latency=0.1)
    await traffic.run(400, minutes)
    show_lost(title, traffic)
    pushes = traffic.pushes
    waited = [
        push
        for push in pushes
        if (push.view.accepted_at or push.ended_at) - push.began_at > LONG_WAIT_SECONDS
    ]
    untold = sum(not push.view.named_the_limit for push in waited)
    show(f"{title}: clients that waited and were not told why", untold, "", 0, f"of {len(waited):,}")
    accepted = sum(push.view.accepted_at is not None for push in pushes)
    show(f"{title}: requests accepted", accepted, note=f"of {len(pushes):,}")


async def slow(repositories, at_most, minutes, world):
    title = f"250 ms a call, {repositories} repositories"
    traffic = Traffic(world, repositories, counted=False, latency=0.25)
    held_back = []

    class CountedError(daemon_api.LimitedError):
        def __init__(self, message):
            super().__init__(message)
            held_back.append(message)

    with mock.patch.object(daemon_api, "LimitedError", CountedError):
        await traffic.run(120, minutes)
    pauses = world.github.limits.refusals + len(held_back)
    show(f"{title}: calls refused by GitHub or held back by the budget", pauses, "", 0)
    posted_at = {
        each.description.split()[-1]: each.created_at
        for repo in traffic.repos
        for each in repo.deployments.values()
    }
    delays = [
        push.runs[0].submitted_at - posted_at[push.request] if push.runs else math.inf
        for push in traffic.pushes
    ]
    show_delays(f"{title}: request to sbatch", delays, at_most)
    show_service(title, traffic.pushes)


def measure(rows="1234", minutes=180):
    """The rows at 250 ms a call run for a third of `minutes`."""
    gc.set_threshold(200_000)  # the sandbox keeps every check, and collecting would take much of the time
    stories = {
        "1": [partial(not_counted, minutes)],
        "2": [partial(counted, minutes)],
        "3": [partial(overloaded, minutes)],
        "4": [partial(slow, 5, 3, minutes // 3), partial(slow, 100, 6, minutes // 3)],
    }
    for row in rows:
        for story in stories[row]:
            simulate(story)


if __name__ == "__main__":
    main(measure)
