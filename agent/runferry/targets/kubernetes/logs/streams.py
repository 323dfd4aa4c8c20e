"""Follows the log of every container of one attempt, from the moment that the watch shows it started."""

import asyncio
import dataclasses
import re
from datetime import UTC, datetime, timedelta
from functools import partial

from runferry.backoff import backoff_seconds
from runferry.errors import UnavailableError, describe_error
from runferry.model.data.plan import JobSpec
from runferry.targets.interface import Handle, LogRead, Memo
from runferry.targets.kubernetes.cluster.api import KubernetesError
from runferry.targets.kubernetes.cluster.context import Cluster
from runferry.targets.kubernetes.logs.buffer import LogBuffer, LogCursor
from runferry.targets.kubernetes.objects import (
    WORKLOAD_NAME,
    Object,
    annotation_of,
    dig,
    each,
    is_finished,
    name_of,
    sidecars_of,
    state_of,
    statuses_of,
)
from runferry.targets.kubernetes.rendering.run_job import FILES, GATE, MAIN, SOURCE, node_of
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.workloads import POD

CHUNK_BYTES = 128 * 1024
QUIET_SECONDS = 120  # then the stream is opened again, in case that it is the connection that is silent
LAST_QUIET_SECONDS = 10
LAST_TRIES = 5  # for the log of a container that has ended, on a node that does not answer
RESTARTED = b"[runferry] The container was restarted, or lines are missing here.\n"
UNREADABLE = b"[runferry] The rest of this log could not be read.\n"

# What pod.sh prints, which goes to the daemon as a note.
_NOTE = re.compile(
    rb"(?m)^runferry-note: (logs matches more than \d{1,4} files\. The others are not followed\.)\n"
)

LONGEST_HELD = 256 * 1024
GAP = b"[runferry] Lines may be missing here: the node no longer has them.\n"


class LogStreams:
    """One attempt's log streams, a task for each container, and the buffer that they fill."""

    def __init__(self, cluster: Cluster, mark: str, spec: JobSpec, seen: KnownObjects, cursor: Memo) -> None:
        self._api, self._tasks = cluster.api, cluster.tasks
        self._mark, self._spec, self._seen = mark, spec, seen
        self._buffer = LogBuffer(cluster.site)
        self._positions = LogCursor.model_validate(cursor).streams
        self._open: dict[str, bool] = {}

    def close(self) -> None:
        self._buffer.close()

    def follow(self) -> None:
        silent = (GATE, SOURCE) if self._spec.logs or self._spec.manifest else (GATE, SOURCE, FILES)
        for uid, pod in self._seen.pods.items():
            for name, status in statuses_of(pod).items():
                key = f"{uid[:13]}/{name}"
                if status.get("containerID") and key not in self._open and name not in silent:
                    self._open[key] = True
                    self._tasks.start((self._mark, key), partial(self._follow, key, uid, name))

    async def read(self, handle: Handle, most_bytes: int) -> LogRead:
        still_open = any(self._open.values())  # before the read, or a stream's last lines could slip between
        read = await self._buffer.read(handle.attempt.log_cursor, most_bytes, handle.only_log_end)
        if self._spec.logs:
            notes = [note.decode() for piece in read.pieces for note in _NOTE.findall(piece.data)]
            pieces = [dataclasses.replace(piece, data=_NOTE.sub(b"", piece.data)) for piece in read.pieces]
            read = dataclasses.replace(read, pieces=pieces, notes=notes)
        return dataclasses.replace(read, more=read.more or (bool(handle.attempt.outcome) and still_open))

    async def _follow(self, key: str, uid: str, container: str) -> None:
        lines = LogLines(*self._positions.get(key, ("", 0)))
        stream = self._stream_name(self._seen.pods[uid], container)

        async def keep(text: bytes) -> None:
            if text:
                await self._buffer.add(key, stream, text, lines.position)

        failures, whole = 0, False
        while failures < LAST_TRIES and uid not in self._seen.gone:
            pod, over = self._seen.pods[uid], self._is_over(uid, container)
            may_restart = dig(pod, "spec.restartPolicy") != "Never" or container in sidecars_of(pod)
            query = lines.rewind(RESTARTED if may_restart else GAP)
            query |= {"container": container, "follow": str(not over).lower()}
            path = self._api.path(POD, name_of(pod), "log")
            quiet_seconds = LAST_QUIET_SECONDS if over else QUIET_SECONDS
            try:
                async with self._api.stream(path, query, quiet_seconds) as content:
                    whole = False
                    async for chunk in content.iter_chunked(CHUNK_BYTES):
                        await keep(lines.feed(chunk))
                        await asyncio.sleep(0)  # a stream that always has more must not hold the loop
                whole = True
                if over:
                    break
            except UnavailableError as error:
                # An outage of the API server is waited out; a node that is gone is not.
                if over and (isinstance(error, KubernetesError) or isinstance(error.__cause__, TimeoutError)):
                    failures += 1
            except Exception as error:  # a line that cannot be parsed, say. It ends only this stream
                describe_error(error, f"logs:{self._mark}")
                whole = False
                break
            await self._pause(uid, container, over, backoff_seconds(2 + failures, longest=8))
        await keep(lines.finish() if whole else UNREADABLE)
        self._open[key] = False

    def _is_over(self, uid: str, container: str) -> bool:
        """Whether the container has ended, and will not be restarted."""
        pod = self._seen.pods[uid]
        terminated = state_of(pod, container, "terminated")
        if is_finished(pod) or not terminated:
            return is_finished(pod)
        if container in sidecars_of(pod):
            return False
        policy = dig(pod, "spec.restartPolicy")
        is_init = container in each(pod, "spec.initContainers.*.name")
        return policy == "Never" or (not terminated["exitCode"] and (is_init or policy == "OnFailure"))

    async def _pause(self, uid: str, container: str, was_over: bool, seconds: float) -> None:
        """Cut short when the watch shows why the stream ended."""
        for _ in range(int(10 * seconds)):
            if uid in self._seen.gone or self._is_over(uid, container) != was_over:
                return
            await asyncio.sleep(0.1)

    def _stream_name(self, pod: Object, container: str) -> str:
        if self._spec.manifest:
            workload = annotation_of(pod, WORKLOAD_NAME)
            parts = [name_of(pod).removeprefix(workload).lstrip("-"), container]
        else:
            parts = [
                f"node {node_of(pod)}" if (self._spec.nodes or 1) > 1 else "",
                "" if container in (MAIN, FILES) else container,
            ]
        return "/".join(filter(None, parts))


class LogLines:
    """Turns a container's timestamped log into its text, so that a new stream can go on where the last ended.

    A position is the latest timestamp so far, and the bytes of text since the first line that had it. Lines
    from stdout and stderr may be stamped out of order, so timestamps alone would lose or double some.
    """

    def __init__(self, stamp: str = "", count: int = 0) -> None:
        self._stamp, self._count = stamp.encode(), count
        self.rewind()

    @property
    def position(self) -> tuple[str, int]:
        return self._stamp.decode(), self._count

    def rewind(self, notice: bytes = GAP) -> dict[str, str]:
        """Get ready for a new stream, and return its query. `notice` is written if the position is not in it."""
        self._rest, self._in_line, self._skip = b"", False, 0
        self._seeking, self._notice = bool(self._stamp), notice
        if not self._stamp:
            return {"timestamps": "true"}
        since = datetime.fromisoformat(self._stamp.decode()).astimezone(UTC) - timedelta(seconds=1)
        return {"timestamps": "true", "sinceTime": f"{since:%Y-%m-%dT%H:%M:%SZ}"}

    def feed(self, chunk: bytes) -> bytes:
        *whole, self._rest = (self._rest + chunk).split(b"\n")
        texts = [self._take(line + b"\n") for line in whole]
        ready = len(self._rest) if len(self._rest) > LONGEST_HELD else self._rest.rfind(b"\r") + 1
        if ready:
            texts.append(self._take(self._rest[:ready]))
            self._rest = self._rest[ready:]
        return b"".join(texts)

    def finish(self) -> bytes:
        """The last line of a container that has ended, if it had no newline."""
        return self.feed(b"\n") if self._rest or self._in_line else b""

    def _take(self, part: bytes) -> bytes:
        stamp, text = b"", part
        if not self._in_line:
            stamp, _, text = part.partition(b" ")
            if stamp[10:11] != b"T" or not stamp[:4].isdigit():
                return b""  # the kubelet's own complaint, such as having run out of file watches
        self._in_line = not part.endswith(b"\n")
        notice = b""
        if self._seeking:
            if stamp < self._stamp:
                return b""
            self._seeking = False
            self._skip, notice = (self._count, b"") if stamp == self._stamp else (0, self._notice)
        if stamp > self._stamp:
            self._stamp, self._count, self._skip = stamp, 0, 0
        if self._skip:
            text, self._skip = text[self._skip :], max(0, self._skip - len(text))
        self._count += len(text)
        return notice + text
