"""Every failure is compared with the default branch's history, which is bounded and changes no verdict."""

from contextlib import closing

import pytest
from rich.console import Console

from runferry.model.data import outcome
from runferry.model.rules import flakiness
from runferry.model.rules.flakiness import JOB, JobResult, PastResults
from runferry.operator import status, status_view
from runferry.store import database
from runferry.store import history as stored
from tests.support.forks import QUARANTINE
from tests.support.simulation.world import simulated


def suite(failing):
    return {"unit": {"tests": "*.xml", "FAILING": failing}}


async def on_pull(world, jobs):
    return await world.run(
        jobs, ci_job=world.github.start_job(pull=world.github.open_pull(world.github.repo))
    )


@simulated
async def test_new_failures_come_first_and_known_ones_name_their_first_commit(world):
    repo, issue = world.github.repo, {"name": "ci", "on-failure": {"issue": {"title": "Red"}}}
    world.policy["issues"] = True
    await world.run(suite("") | {"lint": {}})
    broke = repo.commit({"a": "1"})[:7]
    await world.run(suite("a") | {"old": {"EXIT": 1}})
    repo.commit({"a": "2"})
    await world.run(suite("a b"), top=issue)
    [opened] = world.github.issues(repo)
    assert f"- `b` in unit · **new**\n- `a` in unit · **also failing on main** since `{broke}`" in opened.body

    await on_pull(world, suite("c"))  # which must leave no trace
    posted = await on_pull(world, {"old": {"EXIT": 1}, "lint": {"EXIT": 1}} | suite("a c"))
    text = posted.summary.summary
    assert posted.summary.conclusion == "failure"
    assert text.index("`c` · **new**") < text.index(f"`a` · **also failing on main** since `{broke}`")
    assert text.index("lint") < text.index("unit") < text.index("old")
    assert "failed: c and 1 more" in posted.jobs["unit"].reason
    assert "failed: c and 1 more" in posted.jobs["unit"].error

    known = await on_pull(world, suite("a"))
    assert (known.summary.conclusion, "**new**" in known.summary.summary) == ("failure", False)


@simulated
async def test_what_failed_and_passed_on_one_commit_is_flaky_and_listed_with_its_cost(world):
    jobs = {"train": {"FLAKY": 1, "gpus_per_node": 8, "SECONDS": 45}}
    first = await world.run(jobs)
    assert "**new** (main has no earlier result)" in first.summary.summary
    await world.run(jobs, ci_job=first.ci_job.run.rerun())
    posted = await on_pull(world, jobs)
    assert (posted.summary.conclusion, len(world.cluster.runs)) == ("failure", 3)
    assert "**flaky**: failed 1 of 2 runs" in posted.summary.summary

    with database.reading(world.folder / "state") as connection:
        data = status.flaky(stored.all_results(0, connection), 0, world.now())
    [line] = data["jobs"]
    assert (line["job"], line["flakes"], line["gpu_hours"]) == ("train", 1, pytest.approx(0.1, abs=0.005))
    console = Console(width=200)
    with console.capture() as shown:
        console.print(*status_view.flaky(data))
    assert "train" in shown.get() and "1 of 2" in shown.get()


@simulated
async def test_untrusted_requests_and_other_branches_leave_no_history(world):
    await world.run({"a": {"EXIT": 1}}, ci_job=world.github.start_job(ref="topic"))
    await world.stop()
    world.policy["trusted"], world.config["targets"]["dgx"] = False, QUARANTINE
    assert (await world.run({"a": {"EXIT": 1}})).summary.conclusion == "failure"
    with database.reading(world.folder / "state") as connection:
        assert not list(stored.all_results(0, connection))


def result(code, *failed, tests=5, **fields):
    names = dict.fromkeys((JOB, *failed), code) if failed else {}
    return JobResult(repository="r", file="f", job="j", code=code, failed=names, tests=tests, **fields)


STORIES = {
    "fixed since": ([result("1", "t"), result("2")], "new"),
    "only another test fails": ([result("1", "other")], "new"),
    "a crash says nothing": ([result("1", "t"), result("2", JOB, tests=0)], "also_failing"),
    "passed on a re-run": ([result("1", "t"), result("1"), result("2")], "flaky"),
    "passed while another failed": ([result("1", "t"), result("1", "other")], "flaky"),
    "was not reached": ([result("1", "t"), result("1", "other", tests=2), result("2")], "new"),
    "passed within a run": ([result("1", retried=("t",))], "flaky"),
    "passed on this code": ([result("now")], "flaky"),
    "flaky once, now broken": ([result("1", "t"), result("1"), result("2", "t")], "also_failing"),
}


@pytest.mark.parametrize(("results", "kind"), STORIES.values(), ids=STORIES)
def test_a_tests_history(results, kind):
    assert PastResults(results).history_of("t", result("now", "t"), "main").kind == kind


def test_a_job_with_more_failures_than_are_listed_is_not_called_known():
    findings = outcome.Findings(tests=outcome.TestReport(failures=(outcome.TestCase(name="t"),)))
    found = flakiness.with_histories(
        findings, PastResults([result("1", "t")]), result("2", "t", tests=0), "main"
    )
    assert (found.history, found.tests.failures[0].history.kind) == (None, "also_failing")


def test_the_history_is_bounded_for_a_job_and_in_bytes_and_age(tmp_path, monkeypatch):
    with closing(database.connect(tmp_path)) as connection:

        def runs():
            return [each.run for each in stored.results("s", 0, connection)]

        for run in (*range(1, 121), 0):  # the last is a late re-run of an old one
            for statement in stored.add("s", f"job-{run}", run, result("1", run=run)):
                connection.execute(*statement)
        assert runs() == list(range(21, 121))
        stored.expire(stored.DAYS * 86400 + 31, connection)
        assert runs() == list(range(31, 121))
        monkeypatch.setattr(stored, "MAX_BYTES", 3500)
        stored.expire(0, connection)
        assert runs() == list(range(111, 121))
