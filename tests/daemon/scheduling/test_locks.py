"""Jobs with the same `lock` run one at a time. On virtual time."""

import asyncio
from itertools import pairwise

from runferry.daemon.core import transitions
from tests.support.forks import admit_forks, approval, open_fork_pull, post_approval
from tests.support.simulation.world import simulated

RIG = {"lock": "rig", "SECONDS": 10}


def ran_one_at_a_time(world):
    """The WHO of each run, in order."""
    runs = world.cluster.runs
    assert all(first.ends_at <= second.submitted_at for first, second in pairwise(runs))
    return [run.env["WHO"] for run in runs]


@simulated
async def test_jobs_take_their_lock_in_order_across_requests_and_restarts(world):
    world.start()
    first = await world.post({"a": RIG | {"WHO": "${{ matrix.n }}", "matrix": {"n": [1, 2]}}})
    await world.until(lambda: world.cluster.runs)
    second, third = [await world.post({"a": RIG | {"WHO": who}}) for who in (3, 4)]
    await world.until(
        lambda: second.summary and f"held by a job of request {first.id}" in second.summary.summary
    )
    await world.stop()
    world.start()
    await third.ended()

    assert ran_one_at_a_time(world) == ["1", "2", "3", "4"]


@simulated
async def test_a_job_keeps_its_lock_for_a_retry(world):
    world.start()
    older = await world.post(
        {"build": {"SECONDS": 10, "WHO": "build"}, "a": RIG | {"needs": "build", "WHO": "older"}}
    )
    await world.until(lambda: world.cluster.runs)
    await world.post({"a": RIG | {"SECONDS": 30, "WHO": "newer"}})
    await world.until(lambda: len(world.cluster.runs) == 2)
    world.cluster.runs[1].fate = "node-fail"
    await older.ended()

    del world.cluster.runs[0]
    assert ran_one_at_a_time(world) == ["newer", "newer", "older"]


@simulated
async def test_locks_and_needs_in_opposite_orders_do_not_deadlock(world):
    world.start()
    posted = [
        await world.post(
            {"last": {"lock": one, "needs": "b"}, "b": {"lock": other, "needs": "a"}, "a": {"lock": one}}
        )
        for one, other in ("xy", "yx")
    ]
    assert [(await each.ended()).summary.conclusion for each in posted] == ["success", "success"]


@simulated
async def test_a_cancel_frees_the_lock_or_the_place_in_line(world):
    world.start()
    holder = await world.post({"a": RIG | {"SECONDS": 1e6, "WHO": "holder"}})
    await world.until(lambda: world.cluster.runs)
    waiter, last = [await world.post({"a": RIG | {"WHO": who}}) for who in ("waiter", "last")]
    await asyncio.sleep(10)
    await waiter.withdraw()
    await waiter.ended()
    await holder.withdraw()
    await last.ended()

    assert ran_one_at_a_time(world) == ["holder", "last"]


@simulated
async def test_a_waiting_request_that_is_given_up_and_closed_at_once_holds_up_no_other(world):
    world.start()
    await world.post({"a": RIG | {"SECONDS": 100}})
    await world.until(lambda: world.cluster.runs)
    gone, last = [await world.post({"a": RIG}) for _ in range(2)]
    await world.until(lambda: gone.summary and "held by" in gone.summary.summary)

    context = world.life.context
    request = context.record.requests[gone.id]
    transitions.give_up_request(context, request, "Another daemon answered first")
    context.record.close(request)

    await last.ended()
    assert last.summary.conclusion == "success"


@simulated
async def test_other_locks_repositories_and_untrusted_requests_are_not_held_up(world):
    admit_forks(world)
    github = world.github
    other = github.add_repository("sandbox/other")
    world.start()
    await post_approval(world, approval(github, open_fork_pull(github)), {"a": RIG | {"SECONDS": 1e6}})
    await world.until(lambda: world.cluster.runs)
    await world.post({"a": RIG | {"SECONDS": 1e6}, "b": RIG | {"SECONDS": 1e6, "lock": "other"}})
    await world.post({"a": RIG}, ci_job=github.start_job(other))
    await world.until(lambda: len(world.cluster.runs) == 4, 120)
