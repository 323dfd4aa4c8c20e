"""How jobs of a request follow each other, and what each ending leads to. On virtual time."""

import asyncio

import pytest

from runferry.targets.interface import Deferred, Refused
from tests.support.simulation.world import simulated

FAILS = {"EXIT": 1}
LONG = {"SECONDS": 1000}


def conclusions(posted):
    return {name: job.conclusion for name, job in posted.jobs.items()}


@pytest.mark.parametrize(
    ("jobs", "expected", "verdict"),
    [
        ({"a": {}, "b": {"needs": "a"}}, ["success", "success"], "success"),
        (
            {"a": FAILS, "b": {"needs": "a"}, "c": {"needs": "b"}},
            ["failure", "skipped", "skipped"],
            "failure",
        ),
        ({"a": FAILS, "b": {"needs": "a", "if": "always"}}, ["failure", "success"], "failure"),
        ({"a": {}, "b": {"needs": "a", "if": "failure"}}, ["success", "skipped"], "success"),
        (
            {"a": FAILS, "b": {"needs": "a"}, "c": {"needs": "b", "if": "failure"}},
            ["failure", "skipped", "success"],
            "failure",
        ),
        (
            {"a": FAILS, "b": {"needs": "a", "if": "always"}, "c": {"needs": "b"}},
            ["failure", "success", "skipped"],
            "failure",
        ),
        ({"a": FAILS | {"continue_on_error": True}, "b": {"needs": "a"}}, ["failure", "success"], "success"),
        ({"a": {"TESTS": "fail", "tests": "*.xml"}}, ["failure"], "failure"),
        ({"a": {"tests": "*.xml"}}, ["failure"], "failure"),
    ],
)
@simulated
async def test_needs_and_conditions(world, jobs, expected, verdict):
    posted = await world.run(jobs)

    assert list(conclusions(posted).values()) == expected
    assert (posted.summary.conclusion, posted.answer.state) == (verdict, verdict)
    assert len(world.cluster.runs) == len(expected) - expected.count("skipped")


@simulated
async def test_a_job_starts_only_after_all_that_it_needs(world):
    await world.run({"a": {"SECONDS": "${{ matrix.s }}", "matrix": {"s": [1, 9]}}, "b": {"needs": "a"}})

    *first, last = world.cluster.runs
    assert last.submitted_at >= max(run.ends_at for run in first)


@pytest.mark.parametrize(("fail_fast", "sibling"), [(True, "cancelled"), (False, "success")])
@simulated
async def test_fail_fast_ends_only_the_jobs_of_that_matrix(world, fail_fast, sibling):
    matrix = {"include": [{"exit": 1, "s": 1}, {"exit": 0, "s": 20}]}
    job = {
        "EXIT": "${{ matrix.exit }}",
        "SECONDS": "${{ matrix.s }}",
        "matrix": matrix,
        "fail_fast": fail_fast,
    }

    posted = await world.run({"a": job, "b": {"SECONDS": 20}})

    assert list(conclusions(posted).values()) == ["failure", sibling, "success"]
    assert posted.summary.conclusion == "failure"


def most_at_once(runs):
    return max(sum(other.submitted_at <= run.submitted_at < other.ends_at for other in runs) for run in runs)


@simulated
async def test_max_parallel_holds_and_its_wait_is_not_queue_time(world):
    job = {"SECONDS": 8, "matrix": {"n": [*range(5)]}, "max_parallel": 2, "queue_timeout_minutes": 0.1}

    posted = await world.run({"a": job})

    assert (posted.summary.conclusion, most_at_once(world.cluster.runs)) == ("success", 2)


@simulated
async def test_a_repository_keeps_to_its_max_jobs(world):
    world.policy["max_jobs"] = 2
    world.start()
    posted = await world.post({"a": {"SECONDS": 8, "matrix": {"n": [*range(4)]}}})

    await world.until(lambda: any("max_jobs" in check.title for check in posted.checks))
    await posted.ended()
    assert (len(world.cluster.runs), most_at_once(world.cluster.runs)) == (4, 2)


@simulated
async def test_a_full_target_is_shared_fairly_between_repositories(world):
    world.config["targets"]["dgx"]["max_jobs"] = 4
    other = world.github.add_repository("sandbox/other")
    world.start()
    await world.post({"big": {"SECONDS": 10, "matrix": {"n": [*range(20)]}}})
    await world.until(lambda: len(world.cluster.runs) == 4)
    await world.post({"small": {"SECONDS": 10, "matrix": {"n": [1, 2]}}}, world.github.start_job(other))

    await world.until(lambda: len(world.cluster.runs) >= 8)
    assert sum("small" in run.mark for run in world.cluster.runs[4:8]) == 2
    assert most_at_once(world.cluster.runs) == 4


@pytest.mark.parametrize(("retries", "attempts"), [({}, 3), ({"retries": 0}, 1)])
@simulated
async def test_the_clusters_faults_are_retried_and_every_attempts_log_is_kept(world, retries, attempts):
    world.cluster.chance = lambda fault: fault == "node-fail"

    posted = await world.run({"a": {"LINES": 1} | retries})

    job = posted.jobs["a"]
    assert (job.conclusion, job.cause, job.state, job.attempts) == (
        "failure",
        "cluster",
        "NODE_FAIL",
        attempts,
    )
    check = next(check for check in posted.checks if check is not posted.summary)
    assert all(run.mark in check.text for run in world.cluster.runs)


@pytest.mark.parametrize(("fault", "job", "cause"), [("vanish", {}, "lost"), (None, FAILS, "job")])
@simulated
async def test_nothing_else_is_retried(world, fault, job, cause):
    world.cluster.chance = lambda name: name == fault

    posted = await world.run({"a": job})

    assert (posted.jobs["a"].cause, len(world.cluster.runs)) == (cause, 1)


@simulated
async def test_a_job_that_never_starts_shows_why_and_ends_at_its_queue_timeout(world):
    world.cluster.queue_seconds = 10_000
    world.start()
    posted = await world.post({"a": {"queue_timeout_minutes": 0.5}})

    await world.until(
        lambda: any(check.status == "queued" and "Resources" in check.title for check in posted.checks)
    )
    job = (await posted.ended()).jobs["a"]
    assert (job.conclusion, job.cause, "Resources" in job.reason) == ("timed_out", "queue_timeout", True)
    assert not world.cluster.live()


@simulated
async def test_a_job_that_ran_while_the_daemon_was_down_has_no_queue_timeout(world):
    world.cluster.queue_seconds = 5
    world.start()
    posted = await world.post({"a": {"queue_timeout_minutes": 0.2}})
    await world.until(lambda: world.logged("job.submitted"))
    await world.stop()
    await asyncio.sleep(600)
    world.start()

    assert (await posted.ended()).summary.conclusion == "success"


@simulated
async def test_a_refused_submit_fails_at_once_with_the_schedulers_words(world):
    world.cluster.answer = Refused("invalid partition: gpu")

    job = (await world.run({"a": {}})).jobs["a"]

    assert (job.conclusion, job.reason, job.attempts) == ("failure", "invalid partition: gpu", 0)


@simulated
async def test_a_submit_limit_is_waited_out_and_the_check_says_so(world):
    world.cluster.answer = Deferred("The submit limit is reached")
    world.start()
    posted = await world.post({"a": {}})

    await world.until(lambda: any("submit limit" in check.title for check in posted.checks))
    await asyncio.sleep(120)
    assert sum(call == "submit" for _, call in world.cluster.calls) < 12
    world.cluster.answer = None
    job = (await posted.ended()).jobs["a"]
    assert (job.conclusion, job.attempts, len(world.logged("job.deferred"))) == ("success", 1, 1)


@pytest.mark.slow
@simulated
async def test_status_calls_do_not_grow_with_jobs_and_stay_within_360_an_hour(world):
    world.config["housekeeping"] = {}
    world.start()
    await world.post({"a": {"SECONDS": 10_000, "matrix": {"n": [*range(100)]}}})
    await world.until(lambda: len(world.logged("job.started")) == 100)

    began = world.now() + 30
    await asyncio.sleep(330)

    calls = [call for at, call in world.cluster.calls if at > began and call in ("observe", "leftovers")]
    assert 25 <= len(calls) <= 30
