"""Each deployment is taken once, whatever the list does and whatever came before it. On virtual time."""

import asyncio
import shutil

import pytest

from tests.support.simulation.world import simulated


@pytest.mark.parametrize("payload", ["{", {"version": 1}, {"version": 99}, {"version": 1, "body": "AAAA"}])
@simulated
async def test_a_bad_payload_gets_an_error_and_the_next_request_is_served(world, payload):
    bad = await world.post({"a": {}}, payload=payload)

    good = await world.run({"a": {}})

    assert (bad.answer.state, "payload" in bad.answer.description) == ("error", True)
    assert (good.summary.conclusion, len(world.cluster.runs)) == ("success", 1)


@simulated
async def test_a_repeated_id_runs_once_even_after_its_request_has_closed(world):
    first = await world.run({"a": {}})
    await world.until(lambda: not world.life.context.record.requests)

    again = await world.run({"a": {}}, id=first.id)

    assert (again.answer.state, "repeats" in again.answer.description) == ("error", True)
    assert len(world.cluster.runs) == 1


@simulated
async def test_two_requests_of_one_attempt_cannot_share_a_name(world):
    red = await world.run({"a": {"EXIT": 1}}, top={"name": "ci"})

    green = await world.run({"a": {}}, top={"name": "ci"}, ci_job=red.ci_job.run.add_job("second"))

    assert (green.answer.state, "already has a request named" in green.answer.description) == ("error", True)
    assert [check.conclusion for check in world.github.checks(name="runferry: ci")] == ["failure"]


@pytest.mark.parametrize("newest_first", [True, False])
@simulated
async def test_more_requests_than_a_page_holds_are_all_taken(world, newest_first):
    world.github.options.newest_first = newest_first
    world.github.options.checks_are_content = False
    await world.run({"a": {}})
    await world.stop()
    for _ in range(31):
        await world.post({"a": {"checkout": False}})
    world.start()
    await world.until(lambda: len(world.cluster.runs) == 32)

    await world.post({"a": {}})

    await world.until(lambda: len(world.cluster.runs) == 33)


@simulated
async def test_a_first_start_reruns_no_history(world):
    await world.run({"a": {}})
    await world.stop()
    late = await world.post({"a": {}}, accept_by=world.now() + 5)
    shutil.rmtree(world.folder / "state")
    await asyncio.sleep(200)

    await world.run({"a": {}})

    assert (late.answer.state, "accept-by" in late.answer.description) == ("error", True)
    assert len(world.cluster.runs) == 2
    assert [status.state for status in world.posted[0].deployment.statuses] == ["in_progress", "success"]


@pytest.mark.parametrize("github_was_told", [True, False])
@simulated
async def test_after_a_lost_state_folder_requests_end_with_that_error_and_jobs_are_swept(
    world, github_was_told
):
    world.start()
    posted = await world.post({"a": {"SECONDS": 1000}})
    await world.until(lambda: len(posted.checks) == 2 and world.logged("job.started"))
    await world.stop()
    if not github_was_told:  # as an earlier release could leave it, which started jobs before that status
        posted.deployment.statuses.clear()
    shutil.rmtree(world.folder / "state")
    world.start()

    await posted.ended()
    assert (posted.answer.state, "lost its state folder" in posted.answer.description) == ("error", True)
    assert [check.conclusion for check in posted.checks] == ["failure", "failure"]
    await world.until(lambda: not world.cluster.live())
    assert len(world.cluster.runs) == 1


@simulated
async def test_nothing_runs_for_a_repository_that_is_not_listed(world):
    world.config["repos"] = {"sandbox/repo": world.policy}
    unlisted = await world.post(
        {"a": {}}, world.github.start_job(world.github.add_repository("sandbox/other"))
    )

    await world.run({"a": {}})

    assert (unlisted.answer, len(world.cluster.runs)) == (None, 1)


@simulated
async def test_a_renamed_repository_is_still_served_after_a_restart(world):
    world.config["repos"] = {"sandbox/repo": world.policy}
    await world.run({"a": {}})
    await world.stop()

    world.github.rename(world.github.repo, "renamed")

    assert (await world.run({"a": {}})).answer.state == "success"


@simulated
async def test_an_idle_daemon_uses_no_quota_and_logs_nothing(world):
    world.start()
    await asyncio.sleep(10)
    began = world.now()

    await asyncio.sleep(700)

    answers = {each.status for each in world.github.requests(caller="installation") if each.time > began}
    assert (answers, world.events) == ({304}, [])


@simulated
async def test_a_held_deployment_spends_little_quota_and_is_taken_once_the_hold_ends(world):
    world.start()
    await asyncio.sleep(1)
    world.life.context.admission_blockers["test"] = "Draining"
    posted = await world.post({"a": {}})
    await asyncio.sleep(100)
    assert sum(each.path.endswith("/statuses") for each in world.github.requests()) <= 3
    assert [status.state for status in posted.deployment.statuses] == ["queued"]

    del world.life.context.admission_blockers["test"]

    await world.until(lambda: posted.answer.state == "in_progress", 5)
