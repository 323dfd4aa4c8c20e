"""Runs a command in a container, mostly one of pod.sh's functions, over the `exec` websocket."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import aiohttp

from runferry.errors import RunferryError, UnavailableError
from runferry.event_loop import end_tasks, loop_time
from runferry.targets.hosts.streaming import Sink
from runferry.targets.interactive import WindowSize
from runferry.targets.kubernetes.cluster.api import KubernetesApi
from runferry.targets.kubernetes.objects import Object, each, name_of
from runferry.targets.kubernetes.rendering.run_job import pod_command
from runferry.targets.kubernetes.status.describe import shortened_text
from runferry.targets.kubernetes.workloads import POD

QUIET_SECONDS = 300
KILLED = "137"
_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE = b"\0", b"\1", b"\2", b"\3", b"\4"


class ExecFailedError(RunferryError):
    """A command in a pod failed, or was forbidden. Trying again would not help."""


async def run_in(api: KubernetesApi, pod: Object, container: str, *arguments: str, **options: Any) -> bytes:
    """Call one of pod.sh's functions. The options are those of `execute`."""
    return await execute(api, pod, container, pod_command(*arguments), **options)


async def execute(
    api: KubernetesApi,
    pod: Object,
    container: str,
    command: list[str],
    stdin: AsyncIterator[bytes | WindowSize] | None = None,
    stdout: Sink | None = None,
    has_terminal: bool = False,
    most_bytes: int = 1 << 20,
) -> bytes:
    """Returns the first `most_bytes` of the command's output, unless that goes to `stdout`."""
    printed = bytearray()

    async def keep(data: bytes) -> None:
        printed.extend(data[: most_bytes - len(printed)])

    query = [
        ("container", container),
        ("stdout", "true"),
        ("tty" if has_terminal else "stderr", "true"),
        ("stdin", str(bool(stdin)).lower()),
    ]
    query += [("command", word) for word in command]
    try:
        async with api.socket(api.path(POD, name_of(pod), "exec"), query) as socket:
            status, errors = await _exchange(socket, stdin, stdout or keep)
    except UnavailableError as error:
        if getattr(error.__cause__, "status", None) == 403:
            raise ExecFailedError("runferry's account may not use pods/exec") from None
        raise
    # A container's end kills what runs in it, even a command that has just done its work. The pod tells why.
    if status.get("reason") == "NonZeroExitCode" and KILLED not in each(status, "details.causes.*.message"):
        raise ExecFailedError(shortened_text(errors.decode(errors="replace") or status.get("message")))
    if status.get("status") != "Success":
        raise UnavailableError(shortened_text(status.get("message", "the connection to the pod broke")))
    return bytes(printed)


async def _exchange(
    socket: aiohttp.ClientWebSocketResponse,
    stdin: AsyncIterator[bytes | WindowSize] | None,
    stdout: Sink,
) -> tuple[Object, bytes]:
    async with asyncio.timeout(QUIET_SECONDS) as limit:

        def note_progress() -> None:
            limit.reschedule(loop_time() + QUIET_SECONDS)

        async def send(chunks: AsyncIterator[bytes | WindowSize]) -> None:
            with suppress(ConnectionError):  # the command ended early, and its status says why
                async for chunk in chunks:
                    await socket.send_bytes(_message(chunk))
                    note_progress()

        listening = asyncio.create_task(_listen(socket, stdout, note_progress))
        tasks = [listening, *([asyncio.create_task(send(stdin))] if stdin else [])]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # input that cannot be read would leave the command waiting for it
            return await listening
        finally:
            await end_tasks(*tasks)


def _message(event: bytes | WindowSize) -> bytes:
    if isinstance(event, bytes):
        return _STDIN + event
    return _RESIZE + json.dumps({"Height": event.rows, "Width": event.columns}).encode()


async def _listen(
    socket: aiohttp.ClientWebSocketResponse,
    stdout: Sink,
    note_progress: Callable[[], None],
) -> tuple[Object, bytes]:
    errors = b""
    async for message in socket:
        if message.type != aiohttp.WSMsgType.BINARY:
            break
        note_progress()
        channel, data = message.data[:1], message.data[1:]
        if channel == _STDOUT:
            await stdout(data)
        elif channel == _STDERR:
            errors = (errors + data)[:2000]
        elif channel == _STATUS and data:
            return json.loads(data), errors
    return {}, errors
