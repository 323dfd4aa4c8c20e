"""Bisection against a real registry, with the test in the cluster's place."""

import pytest

from runferry.daemon.followup import cancel_followups, holds_verdict
from runferry.operator.reading import Selection, open_reader
from tests.support.night import FAILED, NODE_DIED, PASSED
from tests.support.waiting import until

pytestmark = pytest.mark.registry


@pytest.fixture
def digests(night, images):
    night.use(images)
    digests = [images.push(f"nightly-{number}") for number in range(8)]
    images.tag(digests[0], "verified")
    return digests


def bisecting(images, newest=7):
    bisect = {"image": "IMAGE", "good": "verified", "tags": "nightly-*"}
    return {
        "vars": {"IMAGE": f"{images.repository}:nightly-{newest}"},
        "on-failure": {"issue": {"title": "Red"}, "bisect": bisect},
    }


def live_rerun(night):
    return next((each for each in night.record.requests.values() if not each.outcome), None)


async def play(night, request, digests, end_of):
    """Returns the numbers of the images that were run."""
    ran = []

    def is_over():
        if rerun := live_rerun(night):
            ran.append(digests.index(rerun.jobs[0].spec.env["IMAGE"].partition("@")[2]))
            night.end(rerun, end_of(ran[-1]))
        followup = night.record.requests[request.id].followups.get("bisect")
        return followup and followup.status != "pending"

    await until(is_over)
    return ran


async def failed_night(night, top, **keys):
    request = await night.admit(top, **keys)
    night.end(request, FAILED)
    return request


def fault_at(number):
    return lambda image: FAILED if image >= number else PASSED


async def test_a_restart_during_every_run_repeats_none(night, images, digests):
    request, reruns = await failed_night(night, bisecting(images)), []
    await until(lambda: not holds_verdict(request))  # a restart that cuts off the issue's write costs 45 s
    for end in (PASSED, PASSED, FAILED, PASSED, FAILED):
        reruns.append((await until(lambda: live_rerun(night))).id)
        await night.record.commit()
        await night.start()
        night.end(night.record.requests[reruns[-1]], end)
    request = await night.settled(request)
    assert list(night.record.requests) == [request.id, *reruns]
    assert request.followups["bisect"].summary == f"The first bad image is {images.repository}:nightly-5"
    assert len(night.issues[0].comments) == 1


async def test_the_next_night_spends_no_runs_on_the_same_fault(night, images, digests):
    await play(night, await failed_night(night, bisecting(images, 6)), digests, fault_at(3))
    second = await failed_night(night, bisecting(images))
    assert await play(night, second, digests, fault_at(3)) == []
    assert "nightly-3, as an earlier bisection found" in second.followups["bisect"].summary


async def test_a_cluster_s_fault_and_a_deleted_image_are_not_counted_as_bad(night, images, digests):
    request = await failed_night(night, bisecting(images))
    await until(lambda: live_rerun(night))
    images.delete(digests[4])
    ran = await play(night, request, digests, lambda image: NODE_DIED if image == 3 else fault_at(7)(image))
    assert (3 in ran, 4 in ran) == (True, False)
    assert request.followups["bisect"].summary.endswith("nightly-7")
    [comment] = night.issues[0].comments
    assert "skipped | A node failed" in comment.body
    assert "not run | The registry no longer has it" in comment.body


@pytest.mark.parametrize(
    ("fault", "runs", "words"),
    [(0, 1, "fails too: the cause is the cluster"), (99, 5, "The evidence conflicts")],
)
async def test_the_issue_hears_when_no_image_is_to_blame(night, images, digests, fault, runs, words):
    request = await failed_night(night, bisecting(images))
    assert len(await play(night, request, digests, fault_at(fault))) == runs
    assert words in night.issues[0].comments[0].body


async def test_a_run_that_failed_for_the_cluster_s_reasons_is_not_bisected(night, images, digests):
    request = await night.run(bisecting(images), NODE_DIED)
    assert (request.followups["bisect"].status, list(night.record.requests)) == ("skipped", [request.id])


async def test_a_failure_in_another_image_is_not_bisected(night, images, digests):
    request = await night.run(bisecting(images), FAILED, job={"image": "python:3.11"})
    assert (request.followups["bisect"].status, list(night.record.requests)) == ("skipped", [request.id])


async def test_only_the_failed_job_is_rerun_and_only_on_images_that_the_policy_allows(night, images, digests):
    night.policy["images"] = [f"{images.repository}:nightly-[0367]"]
    job = {"image": "${{ vars.IMAGE }}", "matrix": {"gpus": [1, 2]}}
    request = await failed_night(night, bisecting(images), job=job)
    assert [job.spec.name for job in (await until(lambda: live_rerun(night))).jobs] == ["test (1)"]
    assert set(await play(night, request, digests, fault_at(5))) == {0, 3, 6}
    assert "comes after" in request.followups["bisect"].summary


async def test_it_does_not_hold_the_verdict_and_is_cancelled_with_its_request(night, images, digests):
    request = await failed_night(night, bisecting(images))
    rerun = await until(lambda: live_rerun(night))
    await until(lambda: not holds_verdict(request))
    cancel_followups(night.context.record, request, "by the operator")
    await night.settled(request)
    assert (request.followups["bisect"].status, "by the operator" in rerun.stop) == ("skipped", True)
    await night.record.commit()
    with open_reader(night.context.config.state_dir) as reader:  # as `cancel --wait` sees it
        assert not reader.has_ended(Selection(request))
        night.end(rerun, FAILED)
        await night.record.commit()
        assert reader.has_ended(Selection(request))


async def test_no_more_runs_are_spent_once_a_newer_run_has_passed(night, images, digests):
    request = await failed_night(night, bisecting(images, 6))
    await until(lambda: live_rerun(night))
    await night.run(bisecting(images), PASSED)
    assert await play(night, request, digests, fault_at(3)) == [0]
    assert request.followups["bisect"].summary == "A newer run has passed"


async def test_no_run_starts_while_the_daemon_takes_no_work(night, images, digests, monkeypatch):
    monkeypatch.setattr("runferry.daemon.followup.HOLDS_SECONDS", 0.01)
    request = await night.admit(bisecting(images))
    night.context.admission_blockers["drain"] = "Draining"
    night.end(request, FAILED)
    await until(
        lambda: "bisect" in request.followups and request.followups["bisect"].summary.startswith("Trying")
    )
    await night.run({}, PASSED)
    await night.run({"on-failure": {"issue": {"title": "Other"}}}, FAILED, file="other.yml")
    assert live_rerun(night) is None
    night.context.admission_blockers.clear()
    await until(lambda: live_rerun(night))


async def test_reruns_do_not_get_secrets_that_the_operator_has_not_granted(night, images, digests):
    request = await night.run(bisecting(images), FAILED, job={"secrets": "HF_TOKEN"})
    followup = request.followups["bisect"]
    assert (followup.status, "only the operator's secrets" in followup.summary) == ("failed", True)
    assert "HF_TOKEN" in night.issues[0].comments[0].body
    assert list(night.record.requests) == [request.id]
