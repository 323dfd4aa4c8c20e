"""Draining one target, cancelling by repository or target, and requests that wait for a drain to end."""

import asyncio

import pytest

from runferry.daemon.intake import orders
from runferry.model.data.submission import DRAIN_NOTICE
from runferry.store.control import DRAIN, Control, drain_order
from tests.support import kubernetes
from tests.support.played import played
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.world import simulated
from tests.support.stack import stop
from tests.support.waiting import until


async def order(world, name, reason="", undo=False):
    """The simulation has no loop that looks for orders."""
    await world.until(lambda: world.life and world.life.context)
    control = Control(world.config["state_dir"])
    control.take_back(name) if undo else control.give(name, reason)
    await orders.obey(world.life.context, control, control.orders())


@simulated
async def test_a_drained_target_holds_its_jobs_and_one_with_a_choice_moves_on(world):
    world.clusters["eks"] = Cluster(world.now)
    world.config["targets"]["eks"] = {"kind": "local"}
    world.policy["targets"].append("eks")
    world.start()
    await order(world, drain_order("dgx"), "New firmware")

    posted = await world.post(
        {"held": {"target": "dgx"}, "free": {"target": ["dgx", "eks"], "overflow_minutes": 60}}
    )
    await asyncio.sleep(120)

    assert (posted.jobs["free"].conclusion, posted.jobs["free"].target) == ("success", "eks")
    assert posted.jobs["held"].waiting_for == "The operator has drained dgx: New firmware"
    assert "New firmware" in posted.summary.summary and not world.cluster.by_mark
    await order(world, drain_order("dgx"), undo=True)
    assert (await posted.ended()).summary.conclusion == "success"
    assert [len(world.logged(event)) for event in ("target.drained", "target.resumed")] == [1, 1]


@simulated
async def test_a_request_outlasts_a_drain(world):
    world.start()
    await order(world, DRAIN)
    patient = await world.post({"a": {}})
    await asyncio.sleep(1200)
    assert patient.answer.description == DRAIN_NOTICE

    await order(world, DRAIN, undo=True)
    assert (await patient.ended()).summary.conclusion == "success"
    late = await world.post({"a": {}}, accept_by=world.now() - 100)
    assert "too late" in (await late.ended()).answer.description


@played
async def test_a_client_waits_through_a_drain(play):
    submit = play.client().submit()
    daemon = await play.next_request()
    await daemon.status("queued", description=DRAIN_NOTICE)
    await asyncio.sleep(900)
    await daemon.accept()
    await daemon.end()

    assert await submit == 0


JOBS = """
name: NAME
defaults: {checkout: false}
jobs: {x: {target: one, run: sleep 600}, y: {target: two, run: sleep 600}}
"""


@pytest.mark.slow
async def test_the_commands_for_one_target_or_repository(stack, operate):
    stack.use(one={"kind": "local"}, two={"kind": "local"})
    assert "next start" in (await operate("drain", "--target", "two", "--reason", "Until *noon*")).output
    client = stack.submit(JOBS.replace("NAME", "ci"))
    await (await stack.start()).event("job.started")
    await stack.shown("runferry: ci", "noon")
    assert "two is drained, so its jobs wait: Until *noon*" in (await operate("status")).output
    assert "with 0 jobs left" in (await operate("drain", "--target", "two", "--wait")).output
    assert "with 1 job left" in (await operate("drain", "--target", "one")).output

    assert (
        "nothing to cancel" in (await operate("cancel", "--target", "one", "--repo", "sandbox/other")).output
    )
    cancelled = await operate("cancel", "--target", "one", "--wait")
    assert cancelled.output.count("Cancelling") == 1 and "(x)" in cancelled.output
    assert (await operate("drain", "--target", "one", "--wait")).output.endswith("no job is left.\n")

    await stop(stack.daemon)
    await stack.start()
    assert len(stack.events("job.submitted")) == 1
    lifted = (await operate("drain", "--undo")).output
    assert "lifted" not in lifted and "one stays drained" in lifted and "two stays drained" in lifted
    lifted = (await operate("drain", "--target", "two", "--undo")).output
    assert "two is lifted" in lifted and "one stays drained" in lifted and "two stays" not in lifted
    await until(lambda: stack.daemon.events("job.started"))
    assert "Cancelling request" in (await operate("cancel", "--repo", "Sandbox/Repo", "--wait")).output
    assert [job["conclusion"] for job in (await client.ended()).jobs.values()] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["drain", "--target", "locl"], "local"),
        (["drain", "--target", "../drain"], "no target"),
        (["drain", "--reason", "why"], "--target"),
        (["drain", "--target", "local", "--reason", "two\nlines"], "one line"),
        (["cancel"], "--repo or --target"),
        (["cancel", "a", "--repo", "sandbox/repo"], "--repo or --target"),
        (["cancel", "--target", ""], "no target"),
        (["cancel", "--repo", "acme/typo"], "does not list"),
        (["status", "--csv"], "--usage"),
    ],
)
async def test_bad_flags_order_nothing(stack, operate, command, words):
    ended = await operate(*command)

    assert ended.code == 2 and words in ended.output and not Control(stack.state_dir).orders()


@pytest.mark.parametrize(
    "word", ["n[1-2", "n[2-1]", "n[a]", "n[1-999999999]", f"n[1-{10**12}]", "../n1", "n 1", ""]
)
async def test_a_bad_list_of_nodes_orders_nothing(stack, operate, word):
    stack.use(dgx={"kind": "slurm", "workspace": str(stack.folder / "ci")})

    assert (await operate("avoid", word)).code == 2 and not Control(stack.state_dir).orders()


@pytest.mark.kubernetes
async def test_on_kubernetes_nodes_are_checked_if_the_account_may_see_them(stack, operate, k8s):
    stack.use(eks=k8s.settings())
    unchecked = await operate("avoid", "no-such-node")
    assert unchecked.code == 0 and "could not be checked" in unchecked.output

    stack.use(eks=k8s.settings(kubeconfig=kubernetes.LAB["K8S_LAB_ADMIN_KUBECONFIG"]))
    stack.write_config()
    node = (await k8s.api.call("GET", "/api/v1/nodes"))["items"][0]["metadata"]["name"]
    assert "has no node typo, so" in (await operate("avoid", node, "typo")).output
