"""Health checks, `retry-on` and avoided nodes, as the daemon handles them."""

import asyncio

import pytest

from runferry.daemon.verdict import bad_nodes
from runferry.daemon.verdict.finish import first_found
from runferry.model.data.marks import job_id_of
from runferry.model.rules.bad_nodes import most_avoided
from runferry.store.control import NodeOrder
from runferry.targets.slurm.hostlist import expand
from tests.support.simulation.cluster import NODES
from tests.support.simulation.world import SECRET, simulated


def places(world, key):
    return [run.node for run in world.cluster.runs if job_id_of(run.mark).startswith(f"{key}-")]


@simulated
async def test_an_unhealthy_node_is_avoided_across_a_restart_until_its_time_is_up(world):
    world.config["targets"]["dgx"]["avoid_minutes"] = 2
    world.cluster.unhealthy = {"n1"}
    job = (await world.run({"a": {"secrets": "TOKEN"}})).jobs["a"]
    assert (job.conclusion, places(world, "a")) == ("success", ["n1", "n2"])
    assert job.reason == "On attempt 2. Attempt 1 ended: The health check failed on n1: ECC errors ***"
    [event] = world.logged("node.unhealthy")
    assert (event["node"], event["evidence"], event["avoided"]) == ("n1", "ECC errors ***", True)
    assert SECRET not in str(bad_nodes.history_of(world.life.context.record, "dgx"))

    await world.stop()
    await world.run({"b": {}})
    assert places(world, "b") == ["n2"]

    world.cluster.unhealthy = set()
    await asyncio.sleep(120)
    await world.run({"c": {}})
    assert places(world, "c") == ["n1"]


@simulated
async def test_a_check_that_fails_everywhere_stops_and_costs_only_a_share_of_the_nodes(world):
    world.cluster.unhealthy = set(NODES)
    job = (await world.run({"a": {}})).jobs["a"]
    assert (job.conclusion, job.cause, job.nodes) == ("failure", "cluster", ("n3",))
    assert job.reason.startswith("The health check failed in all 3 attempts, on n1, n2, n3.")
    assert [event["avoided"] for event in world.logged("node.unhealthy")] == [True, False, False]
    assert list(bad_nodes.avoided_on(world.life.context, "dgx")) == ["n1"]


@simulated
async def test_retry_on_retries_only_what_it_lists_and_gets_no_node_avoided(world):
    by_code = {"retry_on": {"exit-codes": [75]}}
    posted = await world.run(
        {
            "blip": by_code | {"BLIP": 1},
            "always": by_code | {"EXIT": 75, "retries": 1},
            "bug": by_code | {"EXIT": 3},
            "unasked": {"BLIP": 1},
            "text": {"BLIP": 1, "LINES": 2, "retry_on": {"patterns": ["no such", "line 1"]}},
            "stale": {"EXIT": 3, "LINES": 1, "retry_on": {"patterns": ["-1 line 0"]}},  # only in attempt 1
            "passes": {"LINES": 2, "retry_on": {"patterns": "line 1"}},
        }
    )
    assert {name: (job.conclusion, job.cause, job.attempts) for name, job in posted.jobs.items()} == {
        "blip": ("success", None, 2),
        "always": ("failure", "job", 2),
        "bug": ("failure", "job", 1),
        "unasked": ("failure", "job", 1),
        "text": ("success", None, 2),
        "stale": ("failure", "job", 2),
        "passes": ("success", None, 1),
    }
    assert "retry-on found 'line 1' in its log" in posted.jobs["text"].reason
    assert "On attempt 2" in next(check for check in posted.checks if check.name.endswith("/ blip")).title
    assert places(world, "blip") == ["n1", "n2"]
    history = bad_nodes.history_of(world.life.context.record, "dgx")
    assert not history.avoided
    assert history.recent_failures(world.now()) == {"n1": 6, "n2": 2}


@simulated
async def test_a_node_that_the_operator_named_stays_avoided_until_it_is_cleared(world):
    await world.run({"a": {}})
    bad_nodes.obey(world.life.context, NodeOrder("avoid", "dgx", "n1"))
    await world.run({"b": {}})
    bad_nodes.obey(world.life.context, NodeOrder("clear", "dgx", "n1"))
    await world.run({"c": {}})
    assert [run.node for run in world.cluster.runs] == ["n1", "n2", "n1"]


@pytest.mark.parametrize(("count", "most"), [(0, 0), (4, 1), (19, 1), (500, 50)])
def test_the_share_of_avoided_nodes(count, most):
    assert most_avoided(count) == most


def test_a_pattern_is_plain_text_and_may_lie_across_chunks():
    assert first_found(["a.c", "ECC é"], [b"abc E", b"C", b"C \xc3", b"\xa9"]) == "ECC é"
    assert first_found(["a.c"], [b"abc"]) is None


def test_a_list_of_nodes_is_spelled_out():
    assert expand("a[08-10,12],b,r[1-2]n[1-2]") == [
        "a08",
        "a09",
        "a10",
        "a12",
        "b",
        "r1n1",
        "r1n2",
        "r2n1",
        "r2n2",
    ]
    assert expand("") == []
