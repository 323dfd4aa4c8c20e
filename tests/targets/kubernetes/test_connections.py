"""Watches, log streams and credentials when the way to a real cluster is not smooth."""

import asyncio
import contextlib
import gc
import json
import subprocess
from datetime import UTC, datetime, timedelta
from functools import partial
from urllib.parse import urlsplit

import aiohttp
import pytest

from runferry.errors import UnavailableError
from runferry.targets.kubernetes.cluster import api, watches
from runferry.targets.kubernetes.files.pod_exec import execute
from runferry.targets.kubernetes.logs.streams import GAP
from tests.support.kubernetes import (
    FOREVER,
    KINDS,
    container,
    indexed,
    is_told,
    job,
    listening,
    only_the_lab,
    template,
    wait_for,
)
from tests.support.lab import LAB, ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes


def listening_job(script):
    return job(listening(template(container(script))))


def until_told(body):
    """A Job that repeats the body, which may use `$n`, until `stop_counting`."""
    loop = f"n=0; until {is_told('stop')}; do {body}; n=$((n + 1)); done"
    return listening_job(f"{loop}; echo total $n; {wait_for('end')}")


async def stop_counting(k8s, run):
    await k8s.tell("stop")
    await run.logged("total")  # a runtime may drop what comes just before the exit
    await k8s.tell("end")
    return await run.ended()


def assert_counts_up(run):
    *lines, total = run.log.splitlines()
    assert len(run.streams) == 1
    assert lines == [f"line {n}" for n in range(int(total.removeprefix("total ")))]
    assert run.verdict == ("success", None, 0)


class Wire:
    """Carries the target's connections to the API server, and can cut or silence those that are open."""

    def __init__(self, address):
        self._address, self._writers, self._silent, self.tasks = address, set(), set(), set()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def silence(self):
        self._silent |= self._writers

    async def carry(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection(self._address.hostname, self._address.port)
        self._writers |= {writer, far_writer}
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if writer not in self._silent:
                    writer.write(data)
        if writer not in self._silent:
            writer.close()


@pytest.fixture
async def wire(k8s):
    wire = Wire(address := urlsplit(k8s.server["server"]))
    async with await asyncio.start_server(wire.carry, "127.0.0.1", 0) as server:
        route = {
            "server": f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}",
            "tls-server-name": address.hostname,
        }
        k8s.write_kubeconfig({"token": await k8s.token()}, **route)
        yield wire
        wire.cut()
        await asyncio.gather(*wire.tasks)


@pytest.fixture
def requests(monkeypatch):
    """The addresses that are asked for."""
    made, request = [], api.RESTClientObject.request

    def counting(client, method, url, *arguments, **options):
        made.append(url)
        return request(client, method, url, *arguments, **options)

    monkeypatch.setattr(api.RESTClientObject, "request", counting)
    return made


async def test_a_log_resumes_after_cuts_and_restarts(wire, kube, k8s):
    run = await kube.submit([until_told("echo line $n; sleep 0.02")])
    for disturb in ("cut", "restart", "cut", "restart"):
        await run.logged("line", times=run.log.count("line") + 10)
        if disturb == "cut":
            wire.cut()
        else:
            await kube.stop()
            kube.start()
    assert_counts_up(await stop_counting(k8s, run))


async def test_a_watch_that_goes_silent_misses_nothing(wire, kube, k8s, monkeypatch):
    monkeypatch.setattr(watches, "WATCH_SECONDS", 2)
    monkeypatch.setattr(watches, "SILENCE_SECONDS", 4)
    run = await kube.submit([job("echo ran; exit 3", suspend=True)])
    await run.waiting("suspends it")
    wire.silence()
    await k8s.patch("Job", "test", {"spec": {"suspend": False}})
    with monkeypatch.context() as patch:  # only for calls that are repeated, which the test's own are not
        patch.setattr(api, "CALL_SECONDS", 2)
        await run.logged("ran")
    assert ((await run.ended()).verdict, run.log) == (("failure", "job", 3), "ran\n")


async def test_waiting_jobs_cost_no_requests(kube, requests, monkeypatch):
    monkeypatch.setattr(watches, "WATCH_SECONDS", 600)  # renewing a watch is a request
    monkeypatch.setattr(watches, "SILENCE_SECONDS", 600)
    kube.start(queue="gpus")
    runs = [await kube.submit([job("true", f"job-{n}")]) for n in range(20)]
    for run in runs:
        await run.waiting("In Kueue's queue")
    requests.clear()
    for _ in range(20):
        handles = [run.handle for run in runs]
        assert len(await kube.target.observe(handles)) == len(await kube.target.read_logs(handles)) == 20
    assert [
        url for url in requests if "/workloads" not in url
    ] == []  # Kueue's one watch may still be starting


async def test_a_command_s_connection_is_freed_without_a_garbage_collection(kube, k8s):
    def sockets():
        return sum(type(each) is aiohttp.ClientWebSocketResponse for each in gc.get_objects())

    run = await kube.submit([job(FOREVER)])
    await run.logged("up")
    [pod] = await k8s.list("Pod")
    gc.collect()
    gc.disable()
    try:
        before = sockets()
        for _ in range(20):
            await execute(k8s.api, pod, pod["spec"]["containers"][0]["name"], ["true"])
        await until(lambda: sockets() <= before, "the sockets to be freed", seconds=20)
    finally:
        gc.enable()


async def test_long_lines_and_bytes_that_are_not_text_arrive_as_they_are(kube, k8s):
    script = "head -c 5000000 /dev/zero | tr '\\0' x; printf '\\n\\377\\0\\rend'"
    run = await kube.submit([listening_job(f"{script}; {wait_for('end')}")])
    await until(lambda: any(b"\n" in data for data in run.streams.values()))
    await k8s.tell("end")
    assert [*(await run.ended()).streams.values()] == [b"x" * 5_000_000 + b"\n\xff\0\rend\n"]


@only_the_lab
async def test_rotation_loses_nothing_while_followed_and_leaves_a_mark_when_not(kube, k8s):
    # The kubelet itself can lose what is written while it rotates. So the pod fills the file to just over
    # its 10 MiB, with the runtime's 40 bytes a line, and is then silent until the rotation is over.
    filler, count = "x" * 3998, 2600
    fill = f"seq -w {count} | sed s/$/{filler}/"
    steps = {"fill": fill, "followed": "echo followed", "refill": fill, "last": "echo last", "end": "true"}
    script = "; ".join(["echo first", *(f"{wait_for(word)}; {step}" for word, step in steps.items())])
    run = await kube.submit([listening_job(script)])
    await run.logged("first")
    [pod], [stream] = await k8s.list("Pod"), run.streams.values()
    path = k8s.api.path(KINDS["Pod"], pod["metadata"]["name"], "log")

    async def is_rotated():
        with contextlib.suppress(UnavailableError):  # for a moment there is no file
            async with k8s.api.stream(path, {"limitBytes": "100"}, 30) as content:
                return not await content.read()

    await k8s.tell("fill")
    await until(is_rotated, seconds=120)
    await k8s.tell("followed")
    await until(lambda: stream.endswith(b"followed\n"))
    await kube.stop()
    await k8s.tell("refill")
    await until(is_rotated, seconds=120)
    await k8s.tell("last")
    kube.start()
    await until(lambda: stream.endswith(b"last\n"))
    await k8s.tell("end")
    lines = (await run.ended()).log.replace(filler, "-").splitlines()
    filled = [f"{n:04}-" for n in range(1, count + 1)]
    assert lines == ["first", *filled, "followed", GAP.decode().strip(), "last"]


def use_plugin(k8s, folder, token, seconds):
    """An exec plugin, as EKS has. Returns how often it has run."""
    expiry = f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
    version = "client.authentication.k8s.io/v1beta1"
    credential = {
        "apiVersion": version,
        "kind": "ExecCredential",
        "status": {"token": token, "expirationTimestamp": expiry},
    }
    (folder / "credential").write_text(json.dumps(credential))
    k8s.write_kubeconfig(
        {
            "exec": {
                "apiVersion": version,
                "command": "sh",
                "args": ["-c", f"echo >>{folder}/runs; cat {folder}/credential"],
            }
        }
    )
    return lambda: len((folder / "runs").read_text())


async def test_a_plugin_runs_again_when_its_token_nears_its_end_and_not_before(
    kube, k8s, tmp_path, monkeypatch
):
    monkeypatch.setattr(api, "RENEW_SECONDS", 0)
    runs = use_plugin(k8s, tmp_path, await k8s.token(), seconds=200)
    await kube.start().leftovers()
    assert runs() > 1
    use_plugin(k8s, tmp_path, await k8s.token(), seconds=900)
    before = runs()
    await kube.target.leftovers()
    assert runs() == before + 1


async def test_a_token_that_is_rejected_is_renewed(kube, k8s, tmp_path):
    use_plugin(k8s, tmp_path, "expired", seconds=900)
    with pytest.raises(UnavailableError, match="401"):
        await kube.start().leftovers()
    use_plugin(k8s, tmp_path, await k8s.token(), seconds=900)
    assert (await kube.run([job("true")])).verdict == ("success", None, 0)


@only_the_lab
async def test_in_cluster_credentials(kube, k8s, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(await k8s.token() + "\n")
    address = urlsplit(k8s.server["server"])
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", address.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(address.port))
    files = {"token_filename": str(tmp_path / "token"), "cert_filename": k8s.server["certificate-authority"]}
    monkeypatch.setattr(api, "load_incluster_config", partial(api.load_incluster_config, **files))
    assert {each.status for each in await kube.start(kubeconfig=None).diagnose()} == {"ok"}


@only_the_lab
@pytest.mark.disruptive
async def test_a_restart_of_the_api_server_disturbs_nothing(kube, k8s):
    run = await kube.submit([until_told("echo line $n; sleep 0.05")])
    await run.logged("line 5")
    subprocess.run(
        ["bash", ROOT / "tests/lab/k8s-lab.sh", "restart", LAB / "kubernetes", "kube-apiserver"], check=True
    )

    async def is_back():
        with contextlib.suppress(UnavailableError):
            return await k8s.get("Job")

    await until(is_back)
    await run.logged("line", times=run.log.count("line") + 20)
    assert_counts_up(await stop_counting(k8s, run))


@pytest.mark.disruptive  # it takes the whole node for a while
async def test_a_cancel_goes_through_with_over_100_logs_open(kube, k8s):
    containers = [container(FOREVER, f"c{n}") for n in range(21)]
    run = await kube.submit([indexed(template(*containers), 5)])
    await until(lambda: run.log.count("up") == 105, seconds=180)
    await kube.target.cancel([run.handle])
    assert await k8s.get("Job") is None
    run.stopping = True
    assert (await run.ended()).log.count("up") == 105
