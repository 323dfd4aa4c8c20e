"""Every way in which a request is cancelled, and the things that look like one and are not. On virtual time."""

import asyncio

import pytest

from runferry.targets.interface import Deferred
from tests.support.simulation.cluster import SimulatedTarget
from tests.support.simulation.world import simulated

LONG = {"SECONDS": 1000}


async def running(world, jobs=None, **settings):
    if not world.life:
        world.start()
    started = len(world.logged("job.started"))
    posted = await world.post(jobs or {"a": LONG}, **settings)
    await world.until(lambda: len(world.logged("job.started")) > started)
    return posted


async def assert_cancelled(posted, because):
    await posted.ended(30)
    assert (posted.summary.conclusion, posted.answer.state) == ("cancelled", "failure")
    assert because in posted.answer.description


@pytest.mark.parametrize("bumps", [True, False])
@simulated
async def test_a_withdrawal_cancels_running_and_waiting_jobs(world, bumps):
    world.github.options.status_bumps_deployment = bumps
    posted = await running(world, {"a": LONG, "b": {"needs": "a", "if": "always"}})

    await posted.withdraw()

    await assert_cancelled(posted, "its workflow")
    assert {job.conclusion for job in posted.jobs.values()} == {"cancelled"}
    assert [run.was_cancelled for run in world.cluster.runs] == [True]


@simulated
async def test_a_request_withdrawn_before_the_daemon_saw_it_never_runs(world):
    posted = await world.post({"a": {}})
    await posted.withdraw()

    world.start()

    await world.until(lambda: world.logged("request.withdrawn"))
    await asyncio.sleep(10)
    assert not world.cluster.runs
    assert not posted.checks


@simulated
async def test_a_job_that_ends_without_a_word_cancels_though_its_run_goes_on(world):
    ci_job = world.github.start_job()
    ci_job.run.add_job("sibling")
    posted = await running(world, ci_job=ci_job)

    ci_job.end()

    await assert_cancelled(posted, "workflow job ended")


@simulated
async def test_on_enterprise_server_the_end_of_the_run_cancels(world):
    world.github.options.enterprise = True
    world.config["github"]["api_url"] = world.github.api_url
    posted = await running(world)

    posted.ci_job.run.cancel()

    await assert_cancelled(posted, "workflow run ended")


@pytest.mark.parametrize("status", [404, 403, 502, None])
@simulated
async def test_a_failed_lookup_is_no_cancellation(world, status):
    posted = await running(world, {"a": {"SECONDS": 30}})

    with world.github.faults.outage("GET .*/(actions|statuses)", status=status) as lookups:
        await posted.ended()

    assert lookups.hits
    assert posted.summary.conclusion == "success"


@simulated
async def test_a_cancel_during_the_submit_ends_the_job_that_it_makes(world):
    submit, submitting = SimulatedTarget.submit, asyncio.Event()

    async def slow_submit(target, launches):
        submitting.set()
        await world.until(lambda: world.logged("job.cancelling"))
        return await submit(target, launches)

    world.open_target = lambda _, site: type("Slow", (SimulatedTarget,), {"submit": slow_submit})(
        world.cluster, site
    )
    world.start()
    posted = await world.post({"a": LONG})
    await submitting.wait()
    await posted.withdraw()

    await assert_cancelled(posted, "its workflow")
    assert [run.was_cancelled for run in world.cluster.runs] == [True]


@simulated
async def test_a_cancel_before_the_submit_submits_nothing(world):
    world.cluster.answer = Deferred("Not now")
    world.start()
    posted = await world.post({"a": LONG})
    await world.until(lambda: world.logged("job.deferred"))

    await posted.withdraw()

    await assert_cancelled(posted, "its workflow")
    assert not world.cluster.runs


@simulated
async def test_a_cancel_is_done_only_when_the_cluster_confirms_it(world):
    posted = await running(world)
    world.cluster.is_down = True
    await posted.withdraw()
    await asyncio.sleep(120)
    assert posted.summary.status == "in_progress"

    world.cluster.is_down = False

    await posted.ended()
    assert (posted.summary.conclusion, world.cluster.live()) == ("cancelled", [])


@simulated
async def test_a_newer_attempt_cancels_the_older(world):
    same = {"top": {"name": "ci"}, "detach": True}
    older = await running(world, **same)

    newer = await world.run({"a": {"SECONDS": 10}}, ci_job=older.ci_job.run.rerun(), **same)

    await assert_cancelled(older, "Attempt 2")
    assert newer.summary.conclusion == "success"


@simulated
async def test_a_newer_request_cancels_the_older_of_its_group_in_its_repository_only(world):
    elsewhere = world.github.start_job(world.github.add_repository("sandbox/other"))
    older = await running(world, top={"concurrency": "${{ github.ref }}"})
    spared = [
        await running(world, top={"concurrency": "another"}),
        await running(world, top={"concurrency": "${{ github.ref }}"}, ci_job=elsewhere),
    ]

    newer = await world.run({"a": {}}, top={"concurrency": "${{ github.ref }}"})

    await assert_cancelled(older, "concurrency group")
    assert newer.summary.conclusion == "success"
    assert not any(posted.has_ended for posted in spared)


@simulated
async def test_a_detached_request_outlives_its_ci_job_but_not_its_pull_request(world):
    pull = world.github.open_pull(world.github.repo, {"new.txt": "x"})
    posted = await running(world, ci_job=world.github.start_job(event="pull_request", pull=pull), detach=True)
    posted.ci_job.end()
    await asyncio.sleep(30)
    assert (posted.summary.status, posted.summary.head_sha) == ("in_progress", pull.head_sha)

    pull.close()

    await assert_cancelled(posted, "was closed")


@pytest.mark.parametrize("detach", [True, False])
@simulated
async def test_a_merge_groups_request_ends_with_its_branch_and_not_with_a_failed_lookup(world, detach):
    repo, branch = world.github.repo, "gh-readonly-queue/main/pr-1-abc"
    for name in (branch, f"{branch}def"):
        repo.commit({"change": name}, branch=name)
    posted = await running(
        world, ci_job=world.github.start_job(event="merge_group", ref=branch), detach=detach
    )
    await asyncio.sleep(15)
    with world.github.faults.outage("GET .*/matching-refs/.*", status=404):
        await asyncio.sleep(15)
    assert posted.summary.status == "in_progress"

    del repo.refs[f"refs/heads/{branch}"]

    await assert_cancelled(posted, "left the merge queue")
    assert not world.cluster.live()


@simulated
async def test_a_workflow_job_that_ends_after_six_hours_is_pointed_to_detach(world):
    posted = await running(world)
    [request] = world.life.context.record.requests.values()
    request.intent = request.intent.model_copy(update={"admitted_at": world.now() - 5.9 * 3600})

    posted.ci_job.end()

    await assert_cancelled(posted, "With `detach`")
