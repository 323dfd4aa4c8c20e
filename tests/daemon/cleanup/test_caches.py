"""Housekeeping and the operator remove caches, but never under a job."""

import asyncio
from contextlib import nullcontext

import pytest

from runferry.daemon.cleanup.state_folder import DAY
from runferry.model.rules.caches import cache_name
from runferry.store.cache_uses import CacheUses
from tests.support.simulation.cluster import SimulatedTarget
from tests.support.simulation.world import simulated
from tests.support.stack import stop
from tests.support.waiting import until

PASS_SECONDS = 20


class Sizes(dict):
    """Stands in for a target's `CacheFolder`."""

    async def names(self):
        return list(self)

    async def size(self, name):
        return self[name]

    async def move_away(self, name):
        del self[name]

    async def purge(self):
        pass


@pytest.fixture
def caches(monkeypatch):
    """On the simulated cluster. Passes come sooner, since virtual hours cost real seconds."""
    sizes = Sizes()
    monkeypatch.setattr(SimulatedTarget, "open_caches", lambda _: nullcontext(sizes))
    monkeypatch.setattr("runferry.daemon.cleanup.caches.FIRST_PASS_SECONDS", PASS_SECONDS)
    monkeypatch.setattr("runferry.daemon.cleanup.caches.PASS_SECONDS", PASS_SECONDS)
    return sizes


def own_cache(world):
    return cache_name("dgx", world.stored()[0].origin)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"max_cache_mb": 1}, "2 MB"), ({"cache_days": 1e-5}, "unused")]
)
@simulated
async def test_a_cache_that_is_due_goes_only_when_its_job_has_ended(world, caches, settings, reason):
    world.config["housekeeping"] |= settings
    world.start()
    posted = await world.post({"a": {"SECONDS": 4 * PASS_SECONDS}})
    await world.until(lambda: world.cluster.runs)
    caches.update({own_cache(world): 2 << 20, "dgx.99.trusted": 2 << 20})

    await world.until(lambda: "dgx.99.trusted" not in caches)
    await world.until(lambda: not caches)
    assert world.now() > world.cluster.runs[0].ends_at
    assert (await posted.ended()).summary.conclusion == "success"
    assert [reason in line["reason"] for line in world.logged("cache.removed")] == [True, True]


@simulated
async def test_each_job_gives_its_cache_more_time(world, caches):
    async def is_kept_on_day(day):
        world.skew = day * DAY
        await asyncio.sleep(2 * PASS_SECONDS)
        return bool(caches)

    await world.run({"a": {}})
    caches[own_cache(world)] = 1
    assert await is_kept_on_day(13)
    CacheUses(world.config["state_dir"]).note(
        own_cache(world), world.stored()[0].origin, world.daemon_clock()
    )
    assert [await is_kept_on_day(day) for day in (26, 28)] == [True, False]


@simulated
async def test_a_job_waits_while_its_cache_is_being_removed(world):
    await world.run({"a": {}})
    with CacheUses(world.config["state_dir"]).lock(own_cache(world)):
        posted = await world.post({"a": {}})
        await world.until(lambda: world.logged("job.deferred"))
        assert len(world.cluster.runs) == 1
    assert (await posted.ended()).summary.conclusion == "success"


@pytest.mark.slow
async def test_the_operator_lists_and_clears_a_cache_that_no_job_uses(stack, operate):
    await stack.start()
    client = stack.submit(
        """
        jobs:
          a:
            run: cd "$RUNFERRY_CACHE"; mkdir -m 500 model; until [ -e enough ]; do sleep 0.1; done
        """
    )
    caches = "workspace/local/*/caches"
    [model] = await until(lambda: [*stack.state_dir.glob(f"{caches}/*/model")], "the job to fill its cache")
    assert "(sandbox/repo, default-branch): 0 MB, in use" in (await operate("cache")).output
    refused = await operate("cache", "--clear", "sandbox/repo")
    assert (refused.code != 0, "a job is using it" in refused.output, model.exists()) == (True, True, True)

    (model.parent / "enough").touch()
    assert (await client.ended()).code == 0, client.output
    assert "no cache of other/repo" in (await operate("cache", "--clear", "other/repo")).output
    assert "needs a repository" in (await operate("cache", "--clear")).output
    assert (model.exists(), (await operate("cache", "--clear", "sandbox/repo")).code) == (True, 0)
    assert not list(model.parents[1].rglob("model"))
    await stop(stack.daemon)
