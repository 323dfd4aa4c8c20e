"""What a scheduler gets from the batch layer, shown with one that knows only submit, list and kill."""

import asyncio
import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from runferry.errors import RunferryError
from runferry.model.config.sections import RepoConfig
from runferry.targets import kinds
from runferry.targets.interface import Accepted, Deferred, Failed, Refused
from runferry.targets.shell import SCRIPTS
from runferry.trust.policy import check_job
from tests.support import tinyq
from tests.support.slurm import make_spec


async def test_a_bug_or_a_broken_folder_costs_only_its_own_job(tinyq_target, monkeypatch):
    buggy, blocked, good = (tinyq_target.prepare("true") for _ in range(3))
    real = tinyq.make_submission

    def make_submission(config, layout, launch):
        return {}["s3cr3t"] if launch.mark == buggy.launch.mark else real(config, layout, launch)

    monkeypatch.setattr(tinyq, "make_submission", make_submission)
    in_the_way = Path(tinyq_target.target.layout.attempt(blocked.launch.mark))
    in_the_way.parent.mkdir(parents=True)
    in_the_way.touch()
    with capture_logs() as logged:
        await tinyq_target.submit(buggy, blocked, good)
    assert [type(run.answer) for run in (buggy, blocked, good)] == [Refused, Deferred, Accepted]
    assert "An error in runferry (KeyError)" in buggy.answer.reason
    assert "s3cr3t" not in buggy.answer.reason
    assert [(line["event"], line["loop"]) for line in logged] == [
        ("loop.failed", f"submit:{buggy.launch.mark}")
    ]
    found = await tinyq_target.target.find([blocked.handle, good.handle])
    assert [type(each) for each in found.values()] == [Failed, Accepted]
    assert (await tinyq_target.finish(good)).outcome.conclusion == "success"


async def test_a_call_may_run_beside_itself(tinyq_target):
    runs = [tinyq_target.prepare(f"exit {code}") for code in range(3)]
    await asyncio.gather(*map(tinyq_target.submit, runs))
    await asyncio.gather(*(tinyq_target.follow(lambda run=run: run.outcome, run) for run in runs))
    assert [run.outcome.exitcode for run in runs] == [0, 1, 2]


async def test_the_layer_adds_the_health_check(tinyq_target):
    await tinyq_target.restart(health_check=("true", "echo no GPU; false"))
    run = await tinyq_target.run("echo ran")
    assert (run.outcome.cause, list(run.seen.unhealthy.values())) == (
        "cluster",
        ["no GPU (line 2 exited with code 1)"],
    )
    assert "ran" not in run.log.split()


async def test_the_layer_adds_the_container(tinyq_target, tmp_path):
    """Apptainer is a stand-in here, which prints its arguments."""
    (tmp_path / "apptainer").write_text('#!/bin/sh\necho "$@"; exit 3\n')
    (tmp_path / "apptainer").chmod(0o755)
    await tinyq_target.restart(setup=(f"PATH={tmp_path}:$PATH",))
    run = await tinyq_target.run("echo on the bare host", image="/images/a.sif", gpus_per_node=1)
    assert run.outcome.exitcode == 3
    assert run.log.startswith("exec --no-home --nv --bind ") and " /images/a.sif sh " in run.log


async def test_a_scheduler_that_cannot_check_its_nodes_runs_no_job(tinyq_target, monkeypatch):
    monkeypatch.setitem(SCRIPTS, "tinyq/job.sh", SCRIPTS["tinyq/job.sh"].replace("rf_on_each_node", "other"))
    run = await tinyq_target.start("echo ran")
    await tinyq_target.until_logged(run, "lacks one of the functions")
    assert not (run.folder / "work").exists()


def test_every_kind_says_which_policy_keys_apply():
    declared = {kind: importlib.import_module(module).POLICY_KEYS for kind, module in kinds.KINDS.items()}
    assert [kind for kind, keys in declared.items() if any(keys)] == ["slurm"]


def test_a_new_kind_is_held_to_the_keys_that_it_declares(tinyq_config):
    config, spec = SimpleNamespace(targets={"t": tinyq_config}), make_spec("true", target="t")
    check_job(config, RepoConfig(targets=("t",), accounts=("ci",)), spec)
    with pytest.raises(RunferryError, match="must name its partition"):
        check_job(config, RepoConfig(targets=("t",), partitions=("ci",)), spec)
