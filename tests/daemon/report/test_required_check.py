"""On a pull request's head, the required name shows the pull request's own result."""

import asyncio
import json

import pytest

from runferry.sandbox.faults import Fault
from tests.support import posting
from tests.support.simulation.names import BRANCH, NAME
from tests.support.simulation.world import simulated

DOCS = ".github/workflows/docs.yml"
GREEN, RED = 0, 3


class Gate:
    def __init__(self, world):
        self.world, self.pull = world, world.github.open_pull(branch=BRANCH)
        world.start()

    def own(self, **settings):
        return self.world.github.start_job(pull=self.pull, **settings)

    def other(self, event="push"):
        return self.world.github.start_job(ref=BRANCH, event=event)

    async def post(self, ci_job, code, seconds=1, **fields):
        """Returns once the request is accepted or refused."""
        jobs = {"test": {"EXIT": code, "SECONDS": seconds}}
        posted = await self.world.post(jobs, ci_job, top={"name": "gate"}, **fields)
        await self.world.until(lambda: posted.answer)
        return posted

    async def run(self, ci_job, code, **fields):
        return await (await self.post(ci_job, code, **fields)).ended()

    @property
    def shown(self):
        """The conclusion under the name, whether GitHub heeds the check created last or the one completed last."""
        checks = self.world.github.checks(name=NAME)
        if all(check.conclusion for check in checks):
            assert max(checks, key=lambda check: check.completed_at).conclusion == checks[-1].conclusion
        return checks[-1].conclusion


@pytest.mark.parametrize("event", ["push", "workflow_dispatch"])
@simulated
async def test_a_later_request_of_another_event_gets_a_label_and_says_why(world, event):
    gate = Gate(world)
    await gate.run(gate.own(), RED)
    await world.until(lambda: not world.life.context.record.requests)
    await world.stop()
    world.start()
    other = await gate.run(gate.other(event), GREEN)

    assert gate.shown == "failure"
    assert (other.summary.name, other.summary.conclusion) == (f"{NAME} [{event}]", "success")
    assert "shows the result of this commit" in other.summary.summary
    assert f"runferry / gate [{event}] / test" in [check.name for check in other.checks]


@pytest.mark.parametrize(("own", "shown"), [(RED, "failure"), (GREEN, "success")])
@simulated
async def test_a_push_that_came_first_and_ends_last_gives_up_the_name(world, own, shown):
    gate = Gate(world)
    push = await gate.post(gate.other(), GREEN + RED - own, seconds=60)
    assert push.summary.name == NAME
    await gate.run(gate.own(), own)
    await push.ended()

    assert (gate.shown, push.summary.name) == (shown, f"{NAME} [push]")


@simulated
async def test_pushes_alone_keep_the_name_also_on_a_pull_requests_head(world):
    gate = Gate(world)
    for code in (RED, GREEN):
        assert (await gate.run(gate.other(), code)).summary.name == NAME
    assert gate.shown == "success"


@simulated
async def test_a_newer_run_and_its_rerun_replace_the_result_and_an_older_run_does_not(world):
    gate = Gate(world)
    oldest, old, new = gate.own(), gate.own(), gate.own()
    await gate.run(old, GREEN)
    await gate.run(new, RED)
    for ci_job in (old.run.rerun(), oldest):
        assert (await gate.run(ci_job, GREEN)).summary.name == f"{NAME} [older run]"
        assert gate.shown == "failure"

    await gate.run(new.run.rerun(), GREEN)
    assert gate.shown == "success"


@simulated
async def test_an_older_green_does_not_show_through_while_the_new_check_cannot_be_made(world):
    gate = Gate(world)
    await gate.run(gate.other(), GREEN)
    await gate.post(gate.own(), RED, seconds=20)
    world.github.faults.choose = lambda request: Fault(502) if b"createCheckRun" in request.body else None
    await world.post({"test": {}}, gate.own(), top={"name": "gate"})
    await asyncio.sleep(60)

    assert len(world.logged("request.admitted")) == 3 and gate.shown is None


@pytest.mark.parametrize(
    "seconds", [(1, 1), (60, 1), (30, 60)], ids=["in turn", "first ends last", "overlapping"]
)
@pytest.mark.parametrize("codes", [(RED, GREEN), (GREEN, RED), (GREEN, GREEN)])
@simulated
async def test_a_name_of_two_workflows_is_green_only_if_both_are(world, codes, seconds):
    gate = Gate(world)
    first = await gate.post(gate.own(), codes[0], seconds[0])
    await asyncio.sleep(15)
    second = await gate.run(gate.own(workflow=DOCS), codes[1], seconds=seconds[1])
    await first.ended()

    assert gate.shown == ("failure" if RED in codes else "success")
    assert "Give one of them another" in second.summary.summary and "in ci.yml" in second.summary.summary


@simulated
async def test_a_rerun_of_the_red_workflow_turns_a_shared_name_green(world):
    gate = Gate(world)
    red = await gate.run(gate.own(), RED)
    docs = await gate.run(gate.own(workflow=DOCS), GREEN)
    assert (docs.answer.state, docs.jobs["test"].conclusion) == ("failure", "success")

    await gate.run(red.ci_job.run.rerun(), GREEN)
    assert gate.shown == "success"


@simulated
async def test_two_run_files_of_one_workflow_share_the_name(world):
    gate, text = Gate(world), json.dumps({"name": "gate", "jobs": {"a": {"run": "true"}}})
    red = await gate.post(gate.own(), RED, seconds=30)
    ci_job = red.ci_job.run.add_job("docs")
    sent = posting.submission(world.github, files={"docs/gate.yml": text})
    sent = sent.model_copy(update={"file": "docs/gate.yml"})
    await world.run({}, ci_job=ci_job, id=sent.id, payload=posting.signed(ci_job, sent))

    assert (len(world.cluster.runs), (await red.ended()).summary.conclusion, gate.shown) == (
        2,
        "failure",
        "failure",
    )


@simulated
async def test_a_request_that_stops_waiting_for_the_other_workflow_is_not_green(world):
    gate = Gate(world)
    await gate.post(gate.own(), RED, seconds=300)
    docs = await gate.post(gate.own(workflow=DOCS), GREEN)
    await asyncio.sleep(30)
    await world.stop()
    world.start()
    await asyncio.sleep(30)
    assert gate.shown is None

    await docs.withdraw()
    await docs.ended(60)
    assert gate.shown == "failure"
