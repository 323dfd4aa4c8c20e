"""API load and latency on the lab's Kubernetes, with a real `submit`. A proxy counts the daemon's requests."""

import asyncio
import json
import signal
import ssl
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from bench.figures import main, show, show_delays
from bench.lab import open_namespace
from bench.rig import open_rig
from tests.support.kubernetes import FOREVER, KINDS, job
from tests.support.waiting import until

MAX_SECONDS = 3
TIMER_SLACK = 1  # requests a minute: whether the renewal of a watch falls into the window is chance


@asynccontextmanager
async def counting_proxy(k8s):
    """Yields the list of the daemon's requests."""
    requests, server = [], k8s.server
    connector = aiohttp.TCPConnector(
        limit=0, ssl=ssl.create_default_context(cafile=server["certificate-authority"])
    )

    async def forward(request):
        verb = "WATCH" if "watch" in request.query else request.method
        requests.append(f"{verb} {request.path.partition(k8s.namespace + '/')[2].partition('/')[0]}")
        headers = {name: request.headers[name] for name in ("Authorization", "Accept", "Content-Type")}
        body = await request.read()
        async with session.request(
            request.method, server["server"] + request.path_qs, headers=headers, data=body
        ) as answer:
            response = web.StreamResponse(status=answer.status)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
            return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    async with aiohttp.ClientSession(connector=connector) as session, TestServer(app) as proxy:
        k8s.write_kubeconfig({"token": await k8s.token()}, server=f"http://127.0.0.1:{proxy.port}")
        yield requests


def submit(rig, name, workload, count=1):
    rig.commit({f"{name}.json": json.dumps(workload)})
    jobs = {"job": {"manifest": f"{name}.json", "matrix": {"n": list(range(count))}}}
    return rig.submit(json.dumps({"name": name, "jobs": jobs}), name=f"{name}.yml")


async def first_change(k8s, chosen):
    """When a watch of the bench's own sees a change to a Job."""
    async with k8s.api.stream(k8s.api.path(KINDS["Job"]), {"watch": "true"}, 120) as content:
        async for line in content:
            if chosen(json.loads(line)):
                return time.time()
    raise ConnectionError("the watch ended")


async def requests_a_minute(count, minutes):
    async with (
        open_namespace() as k8s,
        counting_proxy(k8s) as requests,
        open_rig(k8s.settings(max_jobs=count)) as rig,
    ):
        await rig.start()
        submit(rig, "waiting", job("true", "${{ job.id }}", suspend=True), count)
        await rig.logged("job.submitted", count)
        await asyncio.sleep(5)
        requests.clear()
        await asyncio.sleep(60 * minutes)
        return len(requests) / minutes, dict(Counter(requests))


async def api_load(jobs, minutes):
    (one, _), (many, kinds) = await asyncio.gather(
        *(requests_a_minute(count, minutes) for count in (1, jobs))
    )
    note = f"{one:.2f} with one; in {minutes:g} minutes {kinds}"
    show(f"Kubernetes, {jobs} waiting Jobs", many, "API requests a minute", one + TIMER_SLACK, note)


async def verdict_seconds(rig, k8s, number):
    def is_complete(event):
        return any(entry["type"] == "Complete" for entry in event["object"]["status"].get("conditions", []))

    completed = asyncio.create_task(first_change(k8s, is_complete))
    client = await submit(rig, f"verdict-{number}", job("echo done")).ended()
    assert client.code == 0, client.output
    await until(lambda: k8s.has_no("Job"))
    return rig.check(f"runferry: verdict-{number}").concluded_at - await completed


async def exit_seconds(rig, _k8s, number, **keys):
    jobs = {"job": {"run": "touch made; sleep 1; cut -d ' ' -f 1 /proc/uptime", **keys}}
    client = await rig.submit(json.dumps({"name": f"exit-{number}", "jobs": jobs})).ended()
    now = time.clock_gettime(time.CLOCK_BOOTTIME)  # the lab's pods share this kernel
    assert client.code == 0, client.output
    return now - float(client.log("job").split()[-1])


async def cancel_seconds(rig, k8s, number):
    deleted = asyncio.create_task(first_change(k8s, lambda event: event["type"] == "DELETED"))
    client = submit(rig, f"cancel-{number}", job(FOREVER))
    await until(lambda: k8s.list("Pod", fieldSelector="status.phase=Running"))
    await asyncio.sleep(1 + number * 0.37 % 2)  # at every point of the daemon's polling
    began = time.time()
    client.signal(signal.SIGTERM)
    seconds = await deleted - began
    await rig.completed(f"runferry: cancel-{number}")
    return seconds


async def delays(what, sample, samples):
    async with open_namespace() as k8s, open_rig(k8s.settings()) as rig:
        await rig.start()
        show_delays(f"Kubernetes, {what}", [await sample(rig, k8s, n) for n in range(samples)], MAX_SECONDS)


async def measure(jobs=200, minutes=4.0, samples=20):
    async with asyncio.TaskGroup() as group:
        group.create_task(delays("final condition to verdict in GitHub", verdict_seconds, samples))
        group.create_task(delays("SIGTERM to `submit` to the Job's deletion", cancel_seconds, samples))
        group.create_task(api_load(jobs, minutes))
    await delays("a `run` job's last command to the client's exit", exit_seconds, samples)
    await delays("the same with an artifact", partial(exit_seconds, artifacts="made"), samples)


if __name__ == "__main__":
    main(measure)
