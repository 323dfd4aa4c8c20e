"""Calls that were under way when their attempt was released."""

import asyncio

import pytest

from runferry.model.data.marks import make_mark
from runferry.model.data.state import Attempt
from runferry.targets.interface import Handle, Site
from runferry.targets.kubernetes import kind
from tests.support.kubernetes import INSTANCE, config_of, spec_of


@pytest.mark.parametrize("stage", ["ended", "released"])
@pytest.mark.parametrize("method", ["read_logs", "observe", "go_ahead"])
async def test_a_call_that_overlaps_a_release_does_not_follow_the_attempt_again(
    tmp_path, monkeypatch, method, stage
):
    site = Site("k8s", INSTANCE, tmp_path, lambda: 0, lambda: None)
    target = kind.open_target(config_of(kubeconfig=tmp_path / "none"), site)
    is_waiting, has_listed = asyncio.Event(), asyncio.Event()

    async def problem(_resource):
        is_waiting.set()
        await has_listed.wait()

    monkeypatch.setattr(target._watches, "problem", problem)
    spec = spec_of(run="true")
    attempt = Attempt(mark=make_mark(INSTANCE, spec.id, 1), target="k8s", submitted_at=0, stage="live")
    handles = [Handle("request", spec, attempt)]

    call = asyncio.create_task(getattr(target, method)(handles))
    await is_waiting.wait()
    attempt.stage = "ended"
    assert await target.release(handles) == {}
    attempt.stage = stage
    has_listed.set()

    assert (await call, target._followed) == ({}, {})
