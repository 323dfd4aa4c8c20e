"""With `rerun: failed`, a re-run costs only what failed, and no pass is carried to anything but the same job."""

import asyncio
import shutil

import pytest

from runferry.daemon.cleanup import state_folder, sweep
from runferry.model.config.sections import HousekeepingConfig
from runferry.model.data.marks import job_id_of
from runferry.targets.interface import Leftover
from tests.support.simulation.world import simulated

TOP = {"name": "ci", "rerun": "failed"}
GOOD = {"LINES": 2, "TESTS": "pass", "tests": "*.xml"}
FLAKY = {"FLAKY": 1}  # it fails in so many attempts of the workflow run
PAIR = {"good": GOOD, "flaky": FLAKY}


async def rerun(world, earlier, jobs, top=TOP, **fields):
    return await world.run(jobs, ci_job=earlier.ci_job.run.rerun(), top=top, **fields)


def ran(world, posted):
    """The cluster's runs for a request, by the job's name."""
    [request] = [each for each in world.stored() if each.id == posted.id]
    names = {job.id: job.spec.name for job in request.jobs}
    return {names[job_id_of(run.mark)]: run for run in world.cluster.runs if job_id_of(run.mark) in names}


@simulated
async def test_only_what_failed_runs_again_with_everything_downstream(world):
    jobs = {
        "build": GOOD,
        "test": {"needs": "build", "matrix": {"n": [0, 1, 2]}, "fail_fast": False}
        | {"FLAKY": "${{ matrix.n }}", "BUILD": "${{ needs.build.id }}"},
        "report": {"needs": "test"},
        "clean": {"needs": "build", "if": "always"},
        "after-clean": {"needs": "clean"},
    }
    first = await world.run(jobs, top=TOP)
    second = await rerun(world, first, jobs)
    third = await rerun(world, second, jobs)

    assert [each.summary.conclusion for each in (first, second, third)] == ["failure", "failure", "success"]
    assert ran(world, second).keys() == {"test (1)", "test (2)", "clean", "after-clean"}
    assert ran(world, third).keys() == {"test (2)", "report", "clean", "after-clean"}
    carried = {name: job.reused_from for name, job in third.jobs.items() if job.reused_from}
    assert carried == {"build": first.id, "test (0)": first.id, "test (1)": second.id}
    assert ran(world, third)["test (2)"].env["BUILD"] == ran(world, first)["build"].env["RUNFERRY_JOB_ID"]
    assert world.cluster.shared == {first.id}

    assert (third.summary.name, third.jobs["build"].tests.passed) == ("runferry: ci", 1)
    assert f"Carried over from attempt 1 (request {first.id})" in third.summary.summary.replace("\\", "")
    await world.until(lambda: any(check.name.endswith("/ build") for check in third.checks))
    [check] = [check for check in third.checks if check.name.endswith("/ build")]
    assert (check.conclusion, first.id in check.summary, "line 1" in check.text) == ("success", True, True)

    fourth = await rerun(world, third, jobs)
    assert len(ran(world, fourth)) == 7, "after a success, everything runs"
    assert world.cluster.shared == {first.id, fourth.id}


@simulated
async def test_by_default_everything_runs_and_the_rerun_says_what_it_could_have_saved(world):
    first = await world.run(PAIR, top={"name": "ci"})
    second = await rerun(world, first, PAIR, top={"name": "ci"})
    assert ran(world, second).keys() == {"good", "flaky"}
    assert "1 job passed in attempt 1 and ran again" in second.summary.summary


@pytest.mark.parametrize(("detach", "button"), [(False, "Re-run failed jobs"), (True, "Re-run all jobs")])
@simulated
async def test_a_failed_check_says_how_to_run_it_again(world, detach, button):
    first = await world.run({"flaky": FLAKY}, top=TOP, detach=detach)
    await world.until(lambda: [check.conclusion for check in first.checks] == ["failure", "failure"])
    for check in first.checks:
        assert f"/actions/runs/{first.ci_job.run.id}/attempts/1) and choose **{button}**" in check.summary


@pytest.mark.parametrize("lost", ["shared folder", "shared folder's time", "target", "log", "var"])
@simulated
async def test_a_job_runs_again_and_says_why_without_its(world, lost):
    world.config["housekeeping"]["workspace_hours"] = 0 if lost == "shared folder's time" else 1
    first = await world.run(PAIR, top=TOP)
    await world.until(lambda: not world.life.context.record.requests)
    if lost == "shared folder":
        world.cluster.shared.clear()
    if lost == "log":
        shutil.rmtree(world.folder / "state" / "requests" / first.id)
    world.cluster.is_down = lost == "target"
    asyncio.get_running_loop().call_later(30, setattr, world.cluster, "is_down", False)

    second = await rerun(world, first, PAIR, vars={"X": "1"} if lost == "var" else {})
    assert (second.summary.conclusion, ran(world, second).keys()) == ("success", {"good", "flaky"})
    assert second.id in world.cluster.shared
    why = {"log": "no longer has the log", "var": "a var"}.get(lost, "has expired or was not found")
    assert why in second.summary.summary.partition("Not carried over from attempt 1")[2]
    if lost != "log":
        [log] = (world.folder / "state" / "requests" / first.id).glob("jobs/good-*/log.txt")
        assert ran(world, first)["good"].mark in log.read_text(), "the earlier log was overwritten"


@simulated
async def test_a_rerun_starts_nothing_while_earlier_jobs_may_write_to_the_shared_folder(world):
    jobs = {"good": GOOD, "slow": {"SECONDS": 40}}
    world.chance = world.cluster.chance = lambda fault: fault == "slow-cancel"
    world.start()
    first = await world.post(jobs, top=TOP, detach=True)
    await world.until(lambda: first.summary and first.jobs["good"].done)
    second = await rerun(world, first, jobs, detach=True)

    assert (first.summary.conclusion, second.summary.conclusion) == ("cancelled", "success")
    assert second.jobs["good"].reused_from == first.id
    assert ran(world, second)["slow"].submitted_at >= ran(world, first)["slow"].ends_at


@simulated
async def test_what_a_rerun_inherited_is_kept_as_long_as_its_own(world):
    first = await world.run(PAIR, top=TOP)
    unrelated = await world.run(PAIR, top=TOP)
    context = world.life.context
    await world.until(lambda: not context.record.requests)
    second = await rerun(world, first, PAIR)
    await world.until(lambda: not context.record.requests)
    closed = {request.id: request.closed_at for request in world.stored()}
    between = (closed[unrelated.id] + closed[second.id]) / 2
    leftovers = [Leftover("workspace", each.id, request_id=each.id) for each in (first, unrelated, second)]
    leftovers.append(Leftover("workspace", "carried job", mark=ran(world, first)["good"].mark))

    async def swept(now):
        keeping = HousekeepingConfig(workspace_hours=0)
        found = await context.record.query(
            lambda connection: sweep.orphans(leftovers, keeping, now, connection)
        )
        return {each.name for each in found}

    assert await swept(between) == {unrelated.id}
    assert await swept(world.now() + 1) == {each.name for each in leftovers}

    world.skew = between + context.config.housekeeping.record_days * 86400 - world.now()
    await state_folder.Expiry(context).run_once()
    assert {request.id for request in world.stored()} == {first.id, second.id}
