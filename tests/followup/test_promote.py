import time

import pytest

from runferry.daemon.followup import holds_verdict
from runferry.errors import InputError, UnavailableError
from runferry.model.data.outcome import Outcome
from tests.support.night import FAILED, PASSED

pytestmark = pytest.mark.registry


def promoting(images, tag="latest", **keys):
    promote = {"image": "IMAGE", "tags": ["latest-verified", "verified-${{ date }}"], **keys}
    return {"vars": {"IMAGE": f"{images.repository}:{tag}"}, "on-success": {"promote": promote}}


@pytest.fixture(autouse=True)
def granted(night, images):
    night.use(images)


@pytest.mark.parametrize("suffix", ["", "-verified"])
async def test_the_image_that_was_tested_is_tagged_though_its_tag_has_moved(night, images, suffix):
    night.sections["time_zone"] = "America/Los_Angeles"
    tested = images.push("latest", ("amd64", "arm64"))
    top = promoting(images, repository=images.repository + suffix)
    request = await night.admit(top, job={"image": "${{ vars.IMAGE }}"})
    spec = request.jobs[0].spec
    assert spec.image == spec.env["IMAGE"] == f"{images.repository}@{tested}"
    images.push("latest")
    assert (await night.finish(request, PASSED)).followups["promote"].status == "done"
    for tag in ("latest-verified", "verified-2026-02-28"):
        assert images.pull(tag, images.path + suffix) == tested


async def test_an_older_run_never_moves_a_tag_back(night, images):
    old, new = images.push("old"), images.push("new")
    older = await night.admit(promoting(images, "old"))
    await night.run(promoting(images, "new"), PASSED)
    await night.start()
    older = await night.finish(night.record.requests[older.id], PASSED)
    await night.run(promoting(images, "old"), PASSED, run_id=1, run_attempt=2)
    assert (images.pull("latest-verified"), images.pull("verified-2026-03-01")) == (new, old)
    assert older.followups["promote"].summary.endswith("a newer run has set latest-verified")


@pytest.mark.parametrize(
    ("end", "keys"),
    [
        (FAILED, {}),
        (PASSED, {"event": "manual"}),
        (PASSED, {"only": ("test",)}),
        (PASSED, {"event": "pull_request", "ref": "refs/pull/7/merge"}),
    ],
)
async def test_some_runs_promote_nothing(night, images, end, keys):
    images.push("latest")
    request = await night.run(promoting(images), end, **keys)
    assert (request.followups["promote"].status, images.pull("latest-verified")) == ("skipped", None)


TESTED = {"image": "${{ vars.IMAGE }}"}


@pytest.mark.parametrize(
    ("job", "end", "status"),
    [
        (TESTED, PASSED, "done"),
        (TESTED, Outcome(conclusion="skipped"), "skipped"),
        (TESTED | {"continue-on-error": True}, FAILED, "skipped"),
        ({"image": "ubuntu:24.04"}, PASSED, "failed"),
        ({}, PASSED, "done"),
    ],
    ids=["passed", "skipped", "allowed to fail", "another image", "a script that may start it"],
)
async def test_a_green_request_promotes_only_an_image_in_which_a_job_passed(night, images, job, end, status):
    digest = images.push("latest")
    jobs = {"test": {"run": "true", **job}, "lint": {"run": "true", "image": f"{images.repository}-lint:1"}}
    request = await night.admit(promoting(images) | {"jobs": jobs})
    night.end(request, PASSED)
    request.jobs[0].outcome = end
    assert (await night.settled(request)).followups["promote"].status == status
    assert images.pull("latest-verified") == (digest if status == "done" else None)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tag": "absent"}, "registry has no image"),
        ({"repository": "someone/else"}, "someone/else is not granted"),
        ({"repository": "localhost:1/pax"}, "must name a repository of 127.0.0.1"),
    ],
)
async def test_what_cannot_work_is_refused_before_a_job_runs(night, images, keys, words):
    images.push("latest")
    with pytest.raises(InputError, match=words):
        await night.admit(promoting(images, **keys))


async def test_an_image_is_not_copied_out_of_a_repository_that_is_not_granted(night, images):
    images.push("latest")
    night.policy["promote"] = [f"{images.repository}-public"]
    with pytest.raises(InputError, match="/pax is not granted"):
        await night.admit(promoting(images, repository=f"{images.path}-public"))


@pytest.mark.parametrize("fault", ["deleted", "unreachable"])
async def test_a_failed_promotion_turns_the_verdict_red(night, images, monkeypatch, closed_port, fault):
    digest = images.push("latest")
    request = await night.admit(promoting(images))
    if fault == "deleted":
        images.delete(digest)
    else:
        dead = f"http://127.0.0.1:{closed_port}"
        monkeypatch.setattr("runferry.github.transport.proxy_for", lambda url: dead)
    night.end(request, PASSED)
    assert holds_verdict(request)
    await night.settled(request)
    assert request.outcome.conclusion == "failure"
    assert request.outcome.reason.startswith("The jobs passed, but promote failed: ")


async def test_a_run_that_will_not_promote_may_try_any_image(night):
    promote = {"image": "IMAGE", "tags": "verified", "when": {"var": "PUBLISH"}}
    top = {"vars": {"IMAGE": "localhost:1/mine:dev", "PUBLISH": "false"}, "on-success": {"promote": promote}}
    request = await night.run(top, PASSED)
    assert request.jobs[0].spec.env["IMAGE"] == "localhost:1/mine:dev"
    assert request.followups["promote"].summary == "PUBLISH is not true"


@pytest.mark.parametrize(("seconds_left", "error"), [(300, UnavailableError), (30, InputError)])
async def test_admission_waits_for_a_dead_registry_and_then_says_why(
    night, images, closed_port, seconds_left, error
):
    images.host = f"127.0.0.1:{closed_port}"
    images.repository = f"{images.host}/pax"
    night.use(images)
    with pytest.raises(error, match="Cannot reach the registry"):
        await night.admit(promoting(images), accept_by=time.time() + seconds_left)


async def test_an_image_whose_job_was_left_out_is_not_promoted_on_the_pass_of_another(night, images):
    images.push("latest")
    jobs = {"lint": {"run": "true"}, "test": {"run": "true", "image": "${{ vars.IMAGE }}", "if": False}}
    request = await night.admit(promoting(images) | {"jobs": jobs})
    night.end(request, PASSED)
    request.jobs[1].outcome = Outcome(conclusion="skipped")
    request = await night.settled(request)
    assert (request.followups["promote"].status, images.pull("latest-verified")) == ("skipped", None)
