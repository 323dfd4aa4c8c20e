"""A watch from a version that the API server no longer has."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from runferry.targets.kubernetes.cluster import api, watches
from tests.support.kubernetes import job
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

GONE = {
    "kind": "Status",
    "apiVersion": "v1",
    "metadata": {},
    "status": "Failure",
    "message": "too old resource version",
    "reason": "Expired",
    "code": 410,
}


class Expiry:
    """Answers for the version that Jobs are first watched from: nothing until it is `due`, and then 410."""

    def __init__(self, form):
        self._form, self.due, self.version = form, asyncio.Event(), None
        self.delivered = []  # the HTTP statuses that the watch got from here

    async def answer(self, request):
        await self.due.wait()
        if self._form == "status":
            return web.json_response(GONE, status=410)
        return web.json_response(text=json.dumps({"type": "ERROR", "object": GONE}) + "\n")


@pytest.fixture
async def expiry(form, monkeypatch):
    expiry, request = Expiry(form), api.RESTClientObject.request

    async def diverting(client, method, url, query, *arguments, **options):
        if url.endswith("/jobs") and "watch" in query:
            expiry.version = expiry.version or query["resourceVersion"]
            if query["resourceVersion"] == expiry.version:
                response = await request(client, method, str(server.make_url("/")), **options)
                expiry.delivered.append(response.status)
                return response
        return await request(client, method, url, query, *arguments, **options)

    monkeypatch.setattr(watches, "SILENCE_SECONDS", 600)  # silence would also make it list again
    monkeypatch.setattr(api.RESTClientObject, "request", diverting)
    async with RawTestServer(expiry.answer) as server:
        yield expiry
        expiry.due.set()


@pytest.mark.parametrize(("form", "status"), [("event", 200), ("status", 410)])
async def test_a_watch_that_gets_410_lists_again_and_misses_nothing(kube, k8s, expiry, status):
    runs = [
        await kube.submit([job("exit 3", name, suspend=True)]) for name in ("changed", "deleted", "later")
    ]
    changed, deleted, later = runs
    for run in runs:
        await run.waiting("suspends it")
    await until(lambda: expiry.version)

    async def has_failed():
        conditions = (await k8s.get("Job", "changed"))["status"].get("conditions", [])
        return any(each["type"] == "Failed" for each in conditions)

    await k8s.delete("Job", "deleted")
    await k8s.patch("Job", "changed", {"spec": {"suspend": False}})
    await until(has_failed)
    assert [run.seen.state for run in runs] == ["Suspended"] * 3

    expiry.due.set()
    assert (await changed.ended()).verdict == ("failure", "job", 3)
    assert (await deleted.ended()).verdict == ("failure", "lost", None)
    await k8s.patch("Job", "later", {"spec": {"suspend": False}})  # for the watch that follows the list
    assert (await later.ended()).verdict == ("failure", "job", 3)
    assert expiry.delivered == [status]
