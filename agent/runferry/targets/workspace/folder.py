"""An instance's folder on a host: putting attempts into it, looking at them, and clearing them away."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from uuid import uuid4

from runferry.targets.hosts.interface import Entry, Host, Root
from runferry.targets.interface import Leftover
from runferry.targets.workspace.layout import REVOKED, Layout
from runferry.targets.workspace.markers import Markers, read_markers
from runferry.targets.workspace.script import Bundle

REMOVE_SECONDS = 600
CHECKOUT_AGE_SECONDS = 3600  # so that no file a job writes has the checkout's time, even on a skewed clock


class Folder:
    def __init__(self, host: Host, layout: Layout) -> None:
        self.host = host
        self.layout = layout
        self._attempts: str | None = None
        self._uploading = asyncio.Lock()

    @property
    def enter(self) -> str:
        """Shell text that makes the folder, for its owner alone, and goes there."""
        root = quote(self.layout.root)
        return f"[ -d {root} ] || mkdir -p -m 700 {root}; cd {root} || exit\n"

    async def attempts(self) -> str:
        """The folder of all attempts, with no link in its path, as `Host.read` wants it."""
        if self._attempts is None:
            result = await self.host.run(self.enter + "mkdir -p attempts && cd -P attempts && pwd")
            self._attempts = result.checked(f"use {self.layout.root}").rstrip("\n")
        return self._attempts

    async def stage(self, bundles: Sequence[Bundle], now: float) -> None:
        """Write all that attempts need in order to start. The cost of a copy of the source falls on the job."""
        sources = {(b.launch.request_id, b.launch.source) for b in bundles if b.launch.source}
        for request_id, source in sources:  # first, so that a failure leaves no secret behind
            await self.upload(request_id, source)
        jobs = [f"attempts/{bundle.launch.mark}" for bundle in bundles]
        folders = {f"{job}/{name}" for job in jobs for name in ("out", "job")}
        folders |= {self.layout.shared(bundle.launch.shared_owner) for bundle in bundles}
        stamp = time.strftime("%Y%m%d%H%M.%S", time.gmtime(now - CHECKOUT_AGE_SECONDS))
        lines = [
            "set -e",
            join(["mkdir", "-p", *folders]),
            "TZ=UTC0 " + join(["touch", "-t", stamp, *(f"{job}/job/checkout" for job in jobs)]),
        ]
        for job, bundle in zip(jobs, bundles, strict=True):
            lines += _write(f"{job}/job", bundle.files)
        lines += [join(["chmod", "u+x", *(f"{job}/job/script" for job in jobs)]), "umask 077"]
        for bundle in bundles:
            if bundle.private:
                private = self.layout.private(bundle.launch.mark)
                lines += [join(["mkdir", "-p", private]), *_write(private, bundle.private)]
        (await self.host.run(self.enter + "\n".join(lines))).checked(f"write to {self.layout.root}")

    async def upload(self, request_id: str, archive: Path) -> None:
        destination = self.layout.archive(request_id, archive)
        async with self._uploading:
            folder = quote(self.layout.request(request_id))
            result = await self.host.run(f"{self.enter}mkdir -p {folder} && ls {folder}")
            if destination.rpartition("/")[2] in result.checked(f"write to {self.layout.root}").split():
                return
            partial = f"{destination}.{uuid4().hex[:8]}"
            await self.host.put(archive, partial)
            (await self.host.run(join(["mv", partial, destination]))).checked("store the source")

    async def claims(self, marks: Iterable[str], revoke: Iterable[str] = ()) -> dict[str, str]:
        """The id of the job that holds each attempt. One that is revoked before a job claims it can never run."""
        lines = [
            f"mkdir -p attempts/{mark} && ln -s {REVOKED} attempts/{mark}/claim 2>/dev/null"
            for mark in map(quote, revoke)
        ]
        lines += [f'echo {mark} "$(readlink attempts/{mark}/claim)"' for mark in map(quote, marks)]
        text = (await self.host.run(self.enter + "\n".join(lines))).checked("read the attempts' claims")
        return {words[0]: words[1] for words in map(str.split, text.splitlines()) if len(words) == 2}

    async def scan(self, roots: Sequence[Root]) -> Mapping[str, list[Entry]]:
        """By mark. Paths start with the mark."""
        found: dict[str, list[Entry]] = defaultdict(list)
        if roots:
            for entry in await self.host.scan(await self.attempts(), roots):
                found[entry.path.partition("/")[0]].append(entry)
        return found

    async def markers(self, marks: Sequence[str]) -> dict[str, Markers]:
        found = await self.scan([Root(f"{mark}/out", 1) for mark in marks])
        return {mark: read_markers(found[mark]) for mark in marks}

    async def forget_secrets(self, marks: Iterable[str]) -> None:
        if folders := [f"attempts/{mark}/job" for mark in marks]:
            # A job in a container may have put a link there, to a folder that it cannot reach itself.
            await self._delete(
                f'set --; for job in {join(folders)}; do [ -L "$job" ] || set -- "$@" "$job/private"; done'
            )

    async def leftovers(self) -> list[Leftover]:
        root = quote(self.layout.root)
        script = f"[ -d {root} ] || exit 0; cd {root} || exit; shopt -s nullglob; printf '%s\\0' attempts/* requests/*"
        leftovers = []
        for path in (await self.host.run(script)).checked(f"list {self.layout.root}").split("\0"):
            group, _, name = path.partition("/")
            if group == "requests":
                leftovers.append(Leftover("workspace", self.layout.request(name), request_id=name))
            elif name.startswith(self.layout.mark_prefix):
                leftovers.append(Leftover("workspace", self.layout.attempt(name), mark=name))
        return leftovers

    async def remove(self, leftovers: Sequence[Leftover]) -> None:
        paths = [leftover.name for leftover in leftovers if leftover.kind == "workspace"]
        parents = (self.layout.attempt(""), self.layout.request(""))
        for path in paths:
            parent, slash, name = path.rpartition("/")
            if parent + slash not in parents or name in ("", ".", ".."):
                raise ValueError(f"{path} is not a workspace of this instance")
        if paths:
            await self._delete(f"set -- {join(paths)}")

    async def remove_root(self) -> None:
        """For an instance that will never come back, as a trial's."""
        await self._delete(f"set -- {quote(self.layout.root)}")

    async def _delete(self, choice: str) -> None:
        """`choice` is shell text that sets "$@" to the paths."""
        # Jobs leave read-only folders, as Go and Bazel do. `find` follows no link to unlock them.
        script = (
            f'{choice}\nrm -rf -- "$@" 2>/dev/null && exit\n'
            'find "$@" -type d ! -perm -700 -exec chmod u+rwx {} \\; 2>/dev/null; rm -rf -- "$@"'
        )
        (await self.host.run(self.enter + script, REMOVE_SECONDS)).checked("remove files")


def _write(folder: str, files: Mapping[str, str]) -> list[str]:
    """`printf` is built into bash, so the text is on no command line."""
    return [f"printf %s {quote(text)} >{quote(f'{folder}/{name}')}" for name, text in files.items()]
