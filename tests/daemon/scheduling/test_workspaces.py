"""Jobs that continue in another's folder, and downloads that point into one, on virtual time."""

import pytest

from runferry.daemon.verdict.files import FetchResult, names_a_workspace
from tests.daemon.reuse.test_reruns import TOP, ran, rerun
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.world import simulated

SLURM = {"kind": "slurm", "workspace": "/ci"}
CHAIN = {
    "fetch": {},
    "build": {"workspace": "fetch"},
    "test": {"workspace": "build", "matrix": {"n": [0, 1]}, "FLAKY": "${{ matrix.n }}", "fail_fast": False},
}


async def closed(world):
    await world.until(lambda: not world.life.context.record.requests)


@simulated
async def test_a_job_waits_only_for_its_own_build_and_takes_that_ones_outputs(world):
    kinds = [
        {"cc": "gcc", "exit": 1, "s": 1},
        {"cc": "nvhpc", "exit": 0, "s": 1},
        {"cc": "icx", "exit": 0, "s": 60},
    ]
    build = {
        "matrix": {"include": kinds},
        "name": "build ${{ matrix.cc }}",
        "fail_fast": False,
        "OUTPUT": "by={mark}",
    }
    build |= {"EXIT": "${{ matrix.exit }}", "SECONDS": "${{ matrix.s }}"}
    test = {
        "workspace": "build",
        "matrix": {"cc": ["gcc", "nvhpc", "icx"]},
        "BY": "${{ needs.build.outputs.by }}",
    }
    posted = await world.run({"build": build, "test": test})
    runs = ran(world, posted)
    assert posted.jobs["test (gcc)"].conclusion == "skipped"
    assert runs["test (nvhpc)"].ends_at < runs["build icx"].ends_at <= runs["test (icx)"].submitted_at
    for name in ("nvhpc", "icx"):
        assert (
            runs[f"test ({name})"].workspace == runs[f"test ({name})"].env["BY"] == runs[f"build {name}"].mark
        )


@simulated
async def test_a_job_that_always_runs_has_the_folder_of_a_failure_and_says_why_it_has_none(world):
    jobs = {"red": {"EXIT": 1}, "skipped": {"needs": "red"}}
    jobs |= {f"after-{key}": {"workspace": key, "if": "always"} for key in jobs}
    posted = await world.run(jobs)
    assert ran(world, posted)["after-red"].workspace == ran(world, posted)["red"].mark
    assert (
        posted.jobs["after-skipped"].reason
        == "It cannot continue in the workspace of skipped: it did not run"
    )


@simulated
async def test_after_a_list_of_targets_it_runs_on_the_one_that_was_chosen_also_after_a_restart(world):
    world.clusters["spare"] = spare = Cluster(world.now, world.chance)
    world.config["targets"]["spare"], world.policy["targets"] = {"kind": "local"}, ["dgx", "spare"]
    world.cluster.queue_seconds = 500
    world.start()
    build = {"target": ["dgx", "spare"], "overflow_minutes": 0.1}
    posted = await world.post(
        {
            "build": build,
            "test": {"workspace": "build", "SECONDS": 20, "BLIP": 1, "retry_on": {"exit-codes": 75}},
        }
    )
    await world.until(lambda: len(spare.runs) == 2)
    await world.stop()
    world.start()
    await posted.ended()
    assert (posted.summary.conclusion, world.cluster.runs, len(world.cluster.gated)) == ("success", [], 1)
    assert [run.workspace for run in spare.runs] == [spare.runs[0].mark] * 3


SHARDS = {
    "workspace": "build",
    "matrix": {"include": [{"n": "1", "s": 5}, {"n": "", "s": 60}]},
    "name": "test ${{ matrix.s }}",
    "SECONDS": "${{ matrix.s }}",
    "BLIP": "${{ matrix.n }}",
    "retry_on": {"exit-codes": 75},
}


@simulated
async def test_a_retry_waits_until_its_folder_is_idle_and_resets_it_also_after_a_restart(world):
    world.start()
    posted = await world.post({"build": {}, "test": SHARDS})
    await world.until(
        lambda: len(world.cluster.runs) == 3 and world.now() > world.cluster.runs[1].ends_at + 20
    )
    await world.stop()
    world.start()
    await posted.ended()
    build, failed, other, retried = world.cluster.runs
    assert (posted.summary.conclusion, retried.submitted_at >= other.ends_at) == ("success", True)
    assert [run.resets for run in (failed, other, retried)] == [None, None, (build.mark, failed.mark)]


@simulated
async def test_a_retry_is_given_up_if_a_later_job_may_need_the_files_that_a_reset_would_remove(world):
    merge = {"workspace": "build", "needs": "test"}
    posted = await world.run({"build": {}, "test": SHARDS, "merge": merge})
    assert (posted.summary.conclusion, len(world.cluster.runs)) == ("failure", 3)
    assert posted.jobs["test 5"].reason.endswith("a reset of its workspace would remove the files of test 60")


BLIP = {"BLIP": 1, "retry_on": {"exit-codes": 75}}
STEP, ALLOCATION = {"allocation": "a"}, {"allocations": {"a": {}}}


@simulated
async def test_a_job_runs_in_the_folder_of_one_whose_retry_was_given_up(world):
    merge = {"workspace": "build", "needs": "test"}
    after = {"workspace": "test", "if": "always", "matrix": {"s": [5]}}
    posted = await world.run({"build": {}, "test": SHARDS, "merge": merge, "after": after})
    assert (posted.jobs["test 5"].conclusion, posted.jobs["after (5)"].conclusion) == ("failure", "success")


@pytest.mark.parametrize("test", [{}, BLIP])
@simulated
async def test_a_retry_gets_its_own_reset_once_the_files_of_another_branch_have_been_used(world, test):
    jobs = {
        "fetch": {},
        "build": {"workspace": "fetch", "SECONDS": 30},
        "test": {"workspace": "build"} | test,
    }
    jobs |= {"x": {}, "y": {"needs": "x"}, "z": {"needs": "y"}}  # so that lint comes last in the graph
    lint = {"workspace": "fetch", "needs": "z", "SECONDS": 100 if test else 1} | BLIP
    posted = await world.run(jobs | {"lint": lint})
    fetch = ran(world, posted)["fetch"]
    failed, retried = (run for run in world.cluster.runs if "-lint-" in run.mark)
    assert (posted.summary.conclusion, retried.resets) == ("success", (fetch.mark, failed.mark))


@simulated
async def test_after_a_lost_allocation_the_shards_that_waited_do_not_go_ahead_of_the_reset(world):
    world.config["targets"]["dgx"] = SLURM
    world.start()
    test = {"workspace": "build", "matrix": {"n": [1, 2, 3, 4]}, "SECONDS": 30}
    jobs = {"build": STEP, "test": STEP | test, "merge": STEP | {"workspace": "build", "needs": "test"}}
    posted, runs = await world.post(jobs, top=ALLOCATION), world.cluster.runs
    await world.until(lambda: len(runs) == 6 and world.now() > runs[2].starts_at + 10)
    runs[0].fail_now()
    await posted.ended()
    assert posted.summary.conclusion == "success"


@simulated
async def test_an_allocation_is_given_back_while_a_retry_waits_for_a_job_outside_it(world):
    world.config["targets"]["dgx"] = SLURM
    jobs = {"build": STEP, "test": STEP | BLIP | {"workspace": "build"}}
    posted = await world.run(jobs | {"other": {"workspace": "build", "SECONDS": 200}}, top=ALLOCATION)
    allocation = world.cluster.runs[0]
    assert (posted.summary.conclusion, allocation.ends_at - allocation.starts_at < 30) == ("success", True)


@simulated
async def test_shards_that_all_failed_are_tried_again_after_one_reset_though_a_later_job_needs_them(world):
    merge = {"workspace": "build", "needs": "test"}
    posted = await world.run({"build": {}, "test": SHARDS | {"BLIP": 1}, "merge": merge})
    resets = [run.resets for run in world.cluster.runs[3:]]
    assert (posted.summary.conclusion, len(resets), len(set(resets)), all(resets)) == ("success", 3, 1, True)


@pytest.mark.parametrize("is_whole", [True, False])
@simulated
async def test_a_rerun_continues_in_the_kept_folder_if_it_is_whole_and_else_builds_again(world, is_whole):
    first = await world.run(CHAIN, top=TOP)
    await closed(world)
    kept = ran(world, first)["fetch"]
    assert not kept.trimmed
    kept.trimmed = not is_whole
    second = await rerun(world, first, CHAIN)
    runs = ran(world, second)
    assert (second.summary.conclusion, len(runs)) == ("success", 1 if is_whole else 4)
    assert runs["test (1)"].workspace == (kept if is_whole else runs["fetch"]).mark
    assert (
        is_whole or "its workspace is no longer whole and unchanged: fetch, build" in second.summary.summary
    )


@simulated
async def test_between_runs_the_jobs_of_a_folder_are_reused_all_together_or_not_at_all(world):
    jobs = {"build": {}, "a": {"workspace": "build"}, "b": {"workspace": "build"}, "apart": {}}
    jobs = {key: job | {"reuse": True} for key, job in jobs.items()}
    await world.run(jobs)
    assert not ran(world, await world.run(jobs))
    posted = await world.run(jobs | {"b": jobs["b"] | {"OTHER": 1}})
    assert ran(world, posted).keys() == {"build", "a", "b"}
    assert "a job that continues in its workspace runs: build" in posted.summary.summary


@simulated
async def test_another_request_of_the_same_workflow_run_gets_a_folder_of_its_own(world):
    jobs = {"build": {"reuse": True}, "test": {"workspace": "build", "FLAKY": 1}}
    first = await world.run(jobs)
    assert ran(world, await world.run(jobs, ci_job=first.ci_job)).keys() == {"build", "test"}


@pytest.mark.parametrize("built", ["plain", "/ci/attempts/{mark}/work/src"])
@simulated
async def test_a_build_that_holds_its_path_is_taken_only_for_the_same_tree_and_while_its_folder_is_whole(
    world, built
):
    build = {"reuse": {"paths": "src"}, "BUILT": built, "artifacts": "built"}
    jobs, holds_path = {"build": build, "test": {"needs": "build", "download": "build"}}, built != "plain"
    world.github.repo.commit({"src/a.c": ""})
    await world.run(jobs)
    await closed(world)
    assert ran(world, await world.run(jobs)).keys() == {"test"}

    world.github.repo.commit({"tests/check.sh": "exit 1"})
    other_tree = await world.run(jobs)
    assert ("build" in ran(world, other_tree), "another commit's files" in other_tree.summary.summary) == (
        holds_path,
    ) * 2
    for run in world.cluster.runs:
        run.trimmed = True
    cleaned = await world.run(jobs)
    assert ("build" in ran(world, cleaned), "no longer whole" in cleaned.summary.summary) == (holds_path,) * 2


@pytest.mark.parametrize(("name", "may_hold"), [("b.tgz", True), ("b.tar.zst", True), ("b.whl", False)])
def test_a_compressed_folder_may_hold_its_path(tmp_path, name, may_hold):
    (tmp_path / name).write_bytes(b"opaque")
    assert names_a_workspace(FetchResult(tmp_path, {name: 6}), "0123") == may_hold


@simulated
async def test_a_folder_is_kept_for_the_download_of_a_build_that_continued_in_it(world):
    build = {"workspace": "fetch", "reuse": True, "BUILT": "/ci/attempts/{mark}/work", "artifacts": "built"}
    jobs = {"fetch": {"reuse": True}, "build": build, "test": {"needs": "build", "download": "build"}}
    await world.run(jobs)
    await closed(world)
    assert ran(world, await world.run(jobs)).keys() == {"test"}


@simulated
async def test_the_policy_judges_an_output_under_slurm(world):
    world.config["targets"]["dgx"], world.policy["partitions"] = SLURM, ["cpu", "gpu"]
    build = {
        "slurm": {"partition": "cpu"},
        "OUTPUT": "ours=gpu\ntheirs=vip\nno=false\nlines<<E\ngpu\ncpu\nE",
    }
    options = {name: {"partition": name} for name in ("ours", "theirs", "lines")}
    options["no"] = {"partition": "ours", "exclusive": "no"}
    jobs = {
        key: {
            "workspace": "build",
            "slurm": {name: f"${{{{ needs.build.outputs.{each} }}}}" for name, each in own.items()},
        }
        for key, own in options.items()
    }
    world.policy["exclusive"] = True
    posted = await world.run({"build": build, **jobs})
    assert ran(world, posted).keys() == {"build", "ours", "no"}
    demands = {job.spec.name: job.demand for job in world.stored()[0].jobs}
    assert (demands["ours"].partitions, demands["no"].exclusive) == (("gpu",), False)
    reasons = {"theirs": "vip is not allowed", "lines": "is not one line"}
    assert all(why in posted.jobs[name].reason for name, why in reasons.items())
