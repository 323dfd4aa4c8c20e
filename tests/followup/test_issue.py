import re

import pytest

from runferry.daemon.followup import holds_verdict
from runferry.model.data import outcome
from runferry.model.data.outcome import Findings, Outcome
from runferry.model.data.state import Attempt
from runferry.store.spool import add_lines
from tests.support.night import FAILED, PASSED
from tests.support.waiting import until

CREATE = r"POST .*/issues$"


def with_issue(**keys):
    return {"on-failure": {"issue": {"title": "Nightly failed", "label": "Nightly-CI", **keys}}}


TOP = with_issue()


def failing(*names, message="assert 1 == 2"):
    cases = tuple(outcome.TestCase(name=name, message=message) for name in names)
    counts = outcome.TestCounts(total=len(names), failed=len(names))
    return Findings(tests=outcome.TestReport(counts=counts, failures=cases))


def states(night):
    return [issue.state for issue in night.issues]


@pytest.mark.slow
async def test_one_issue_is_opened_updated_and_closed(night):
    assert (await night.run(TOP, PASSED)).followups["issue"].status == "skipped"
    await night.run(TOP, FAILED, failing("test_old"))
    [issue] = night.issues
    assert (issue.title, issue.labels) == ("Nightly failed", ["Nightly-CI"])

    nodes = FAILED.model_copy(update={"details": "n1: NCCL timeout\nn2: out of memory"})
    request = await night.run(TOP, nodes, failing("test_old", "test_fresh"))
    assert request.followups["issue"].url.endswith(f"/issues/{issue.number}")
    assert "failing since [2026-03-02]" in issue.body
    assert "(2 runs in a row)" in issue.body
    assert f"[workflow run]({request.origin.run_url})" in issue.body
    assert "- `test_old` in test\n- `test_fresh` in test" in issue.body
    assert "n1: NCCL timeout\nn2: out of memory" in issue.body

    await night.run(TOP, PASSED)
    assert states(night) == ["closed"]
    assert ["passes again" in comment.body for comment in issue.comments] == [True]

    await night.run(TOP, FAILED)
    assert states(night) == ["closed", "open"]
    assert "failing since [2026-03-05]" in night.issues[1].body


async def test_each_file_and_branch_has_its_own(night):
    for keys in ({}, {"file": "other.yml"}, {"ref": "refs/heads/release"}):
        await night.run(TOP, FAILED, **keys)
    await night.run(TOP, PASSED, file="other.yml")
    assert states(night) == ["open", "closed", "open"]


@pytest.mark.parametrize(
    ("top", "keys"),
    [
        (TOP, {"event": "manual"}),
        (TOP, {"only": ("test",)}),
        (TOP, {"event": "pull_request_target", "pull_request": 7}),
        (TOP, {"ref": "refs/tags/v1"}),
        (with_issue(when={"event": "schedule"}), {"event": "push"}),
        (with_issue(when={"branch": "release/*"}), {}),
        (with_issue(when={"var": "FILE"}) | {"vars": {"FILE": "false"}}, {}),
    ],
)
async def test_some_runs_neither_open_nor_close_it(night, top, keys):
    await night.run(top, FAILED, **keys)
    assert states(night) == []
    await night.run(TOP, FAILED)
    assert (await night.run(top, PASSED, **keys)).followups["issue"].status == "skipped"
    assert states(night) == ["open"]


async def test_nothing_follows_a_cancel(night):
    cancelled = await night.run(TOP, Outcome(conclusion="cancelled"))
    stopped = await night.admit(TOP)
    stopped.stop = "Cancelled by ada"
    await night.finish(stopped, FAILED)
    assert (cancelled.followups, stopped.followups, night.issues) == ({}, {}, [])


@pytest.mark.parametrize(("late", "newer", "expected"), [(FAILED, PASSED, []), (PASSED, FAILED, ["open"])])
async def test_an_older_run_that_ends_late_changes_nothing(night, late, newer, expected):
    older = await night.admit(TOP)
    await night.run(TOP, newer)
    await night.start()
    await night.finish(night.record.requests[older.id], late)
    await night.run(TOP, late, run_id=1, run_attempt=2)
    assert states(night) == expected


@pytest.mark.parametrize("order", [1, -1])
async def test_a_pass_beside_a_failure_in_the_same_run_does_not_close_it(night, order):
    ends = [
        (await night.admit(TOP | {"name": name}, run_id=5), end)
        for name, end in (("a", FAILED), ("b", PASSED))
    ]
    for request, end in ends[::order]:
        await night.finish(request, end)
    assert states(night) == ["open"]


@pytest.mark.parametrize(
    ("nights", "expected"),
    [
        (["a+ b-", "a+ b-", "a+ b-"], ["open"]),
        (["a- b-", "a+ b-"], ["open"]),
        (["a- b-", "a+ b+"], ["closed"]),
        (["a+ b-", "a+", "a+"], ["closed"]),
        (["monday-", "tuesday-", "wednesday+"], ["closed"]),
    ],
    ids=["one goes on failing", "one is mended", "both are mended", "one is dropped", "the name changes"],
)
async def test_a_file_that_is_submitted_under_several_names_keeps_one_issue(night, nights, expected):
    for run_id, ends in enumerate(nights, start=1):
        for end in ends.split():
            await night.run(TOP | {"name": end[:-1]}, PASSED if end.endswith("+") else FAILED, run_id=run_id)
    assert states(night) == expected
    failing_nights = sum("-" in ends for ends in nights)
    assert re.search(rf"\({failing_nights} runs? in a row\)", night.issues[0].body)


async def test_a_rename_during_the_run_makes_no_second_issue(night):
    await night.run(TOP, FAILED)
    request = await night.admit(TOP)
    night.github.rename(night.github.repo, "renamed")
    assert (await night.finish(request, FAILED)).followups["issue"].status == "done"
    assert states(night) == ["open"]


async def test_two_requests_that_end_together_share_one_issue_though_lists_lag(night):
    night.github.options.list_lag_seconds = 600
    requests = [await night.admit(TOP) for _ in range(3)]
    for request in requests:
        night.end(request, FAILED)
    for request in requests:
        await night.settled(request)
    assert states(night) == ["open"]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_lost_answer_makes_no_second_issue_or_comment(night, crash):
    night.github.options.list_lag_seconds = 0.3
    for end, write in ((FAILED, CREATE), (PASSED, r"POST .*/comments$")):
        lost = night.github.faults.lose_reply(write)
        request = await night.admit(TOP)
        night.end(request, end)
        await until(lambda lost=lost: lost.hits)
        if crash:
            await night.start()
        await night.settled(request)
    assert [(issue.state, len(issue.comments)) for issue in night.issues] == [("closed", 1)]


async def test_a_write_that_never_arrived_is_sent_again(night, monkeypatch):
    monkeypatch.setattr("runferry.followup.issue.tracker.SETTLE_SECONDS", 0.1)
    night.github.faults.fail(CREATE)
    await night.run(TOP, FAILED)
    assert states(night) == ["open"]


async def test_after_a_lost_state_folder_it_is_found_by_marker_and_creator(night):
    await night.run(TOP, FAILED)
    [ours] = night.issues
    github = night.github
    copy = github.open_issue(github.repo, "A copy", github.add_person("eve", "write", github.repo))
    copy.body = ours.body
    await night.stop()
    for file in night.folder.glob("record.sqlite*"):
        file.unlink()
    await night.run(TOP, PASSED)
    await night.run(TOP, FAILED)
    assert states(night) == ["closed", "open", "open"]


async def test_one_that_a_person_closed_is_left_closed(night):
    await night.run(TOP, FAILED)
    night.issues[0].state = "closed"
    await night.run(TOP, FAILED)
    assert states(night) == ["closed", "open"]


async def test_an_outage_holds_the_verdict_only_for_a_while(night):
    with night.github.faults.outage("/issues", status=503):
        request = await night.admit(TOP)
        night.end(request, FAILED)
        assert holds_verdict(request)
        await until(lambda: not holds_verdict(request))
        assert request.followups["issue"].status == "pending"
    assert (await night.settled(request)).followups["issue"].status == "done"


async def test_a_refusal_by_github_fails_the_followup(night):
    night.github.repo.has_issues = False
    followup = (await night.run(TOP, FAILED)).followups["issue"]
    assert (followup.status, "disabled" in followup.summary) == ("failed", True)


async def test_a_flood_of_hostile_names_fits_and_stays_text(night):
    names = [f"test_{number}`@ada\n# <img src=x>" + "é" * 500 for number in range(300)]
    await night.run(TOP, FAILED, failing(*names, message="```\n@ada"), job={"matrix": {"n": list(range(12))}})
    [issue] = night.issues
    assert len(issue.body.encode()) <= 65_535
    assert "\n# <img" not in issue.body
    assert issue.body.endswith("passes again.")


async def test_each_node_s_error_is_shown_once(night):
    request = await night.admit(TOP)
    [job] = request.jobs
    job.all_attempts.append(Attempt(mark="mark", target="dgx", submitted_at=0))
    lines = [("rank 0", "NCCL error: peer gone"), ("", "[INFO] ERROR: noise"), ("rank 1", "CUDA error: ECC")]
    for stream, line in [*lines, ("rank 2", "NCCL error: peer gone"), ("rank 3", "fine")]:
        night.context.spool.append(job, job.log, add_lines(job.log, stream, f"{line}\n".encode()))
    await night.finish(request, FAILED)
    errors = re.findall(r"Error in `(.*)`:\n\n```text\n(.*)\n```", night.issues[0].body)
    assert errors == [("rank 0, rank 2", "NCCL error: peer gone"), ("rank 1", "CUDA error: ECC")]


async def test_a_grant_that_was_taken_back_opens_no_issue(night):
    request = await night.admit(TOP)
    await night.record.commit()
    night.policy["rules"] = [{"when": {"refs": ["main"]}, "issues": False}]
    await night.start()
    request = await night.finish(night.record.requests[request.id], FAILED)
    assert (request.followups["issue"].summary, night.issues) == ("The operator no longer grants issues", [])
