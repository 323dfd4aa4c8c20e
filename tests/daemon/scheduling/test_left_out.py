"""What becomes of jobs that `if` leaves out. On virtual time."""

from runferry.model.data.outcome import TestCounts as Counts
from runferry.results import result_files
from tests.support.simulation.world import simulated

NOT_FULL = {"vars": {"FULL": "false"}}
FULL = {"if": "${{ vars.FULL }}"}


@simulated
async def test_a_job_that_is_left_out_is_skipped_with_its_dependents_and_asks_nothing_of_the_policy(world):
    world.policy["max_nodes"] = 1
    forbidden = {"nodes": 64, "secrets": "NOT_GRANTED", "target": "elsewhere"}
    jobs = {
        "build": {"SECONDS": 20},
        "soak": FULL | forbidden | {"needs": "build"},
        "report": forbidden | {"needs": "soak"},
        "tidy": {"needs": "soak", "if": "always"},
    }
    posted = await world.run(jobs, top=NOT_FULL)

    assert [job.conclusion for job in posted.jobs.values()] == ["success", "skipped", "skipped", "success"]
    assert (posted.summary.conclusion, posted.summary.title) == ("success", "4 jobs: 2 passed, 2 skipped")
    assert "soak" in posted.summary.summary
    assert "FULL is false" in posted.summary.summary
    build, tidy = world.cluster.runs
    assert tidy.submitted_at >= build.ends_at


@simulated
async def test_a_request_in_which_nothing_runs_succeeds_and_says_so(world):
    world.policy["issues"] = True
    top = {"name": "nightly", "on-failure": {"issue": {"title": "Red"}}}
    jobs = {"soak": FULL | {"EXIT": 1}}
    await world.run(jobs, top=top | {"vars": {"FULL": "true"}})

    posted = await world.run(jobs, top=top | NOT_FULL)

    assert (posted.summary.conclusion, posted.answer.state) == ("success", "success")
    assert posted.summary.title.startswith("Nothing ran")
    assert "issue: No job ran" in posted.summary.summary
    assert [issue.state for issue in world.github.issues(world.github.repo)] == ["open"]
    assert len(world.cluster.runs) == 1


def test_a_badge_for_nothing_is_not_green():
    assert result_files.badge("ci", "success", Counts(total=2, skipped=2))["color"] == "lightgrey"
