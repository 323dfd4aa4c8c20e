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
from runferry.trust.limits import check_job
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
    assert "a bug (KeyError)" in buggy.answer.reason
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


def test_every_kind_says_which_policy_keys_apply():
    declared = {kind: importlib.import_module(module).POLICY_KEYS for kind, module in kinds.KINDS.items()}
    assert [kind for kind, keys in declared.items() if any(keys)] == ["slurm"]


def test_a_new_kind_is_held_to_the_keys_that_it_declares(tinyq_config):
    config, spec = SimpleNamespace(targets={"t": tinyq_config}), make_spec("true", target="t")
    check_job(config, RepoConfig(targets=("t",), accounts=("ci",)), spec)
    with pytest.raises(RunferryError, match="must name its partition"):
        check_job(config, RepoConfig(targets=("t",), partitions=("ci",)), spec)
