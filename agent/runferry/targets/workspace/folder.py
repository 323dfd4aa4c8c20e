"""An instance's folder on a host: putting attempts into it, looking at them, and clearing them away."""

import asyncio
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from uuid import uuid4
from weakref import WeakValueDictionary

from runferry.errors import UnavailableError
from runferry.model.common.wording import escaped
from runferry.targets.hosts.interface import BULK_BYTES, Host, HostError, Result, Root
from runferry.targets.interface import Diagnosis, Failed, LeaseHeldError, Leftover
from runferry.targets.shell import SCRIPTS, with_values
from runferry.targets.workspace.attempt_commands import AttemptCommands
from runferry.targets.workspace.layout import Bundle, Layout
from runferry.targets.workspace.listing import Lister
from runferry.targets.workspace.markers import Markers, read_markers

REMOVE_SECONDS = 30  # for one folder. After that its removal goes on by itself, and the next one begins
REMOVE_ROOT_SECONDS = 600
REMOVALS_AT_ONCE = 2  # the other shells of the bulk connection stay free for slow listings
MAX_LEASE_SECONDS = 300  # a link that claims to last longer is no lease

_FUNCTIONS = SCRIPTS["workspace/folder.sh"]
_LEASE_HELD = 75
_FULL = re.compile(r"No space left on device|quota exceeded")
_MAKE_ROOM = "Free some space there, raise the quota, or lower `workspace_hours`."


class Folder:
    """WORKSPACE/rf-INSTANCE. Calls that serve many attempts give each its own result."""

    def __init__(self, host: Host, layout: Layout) -> None:
        self.host = host
        self.layout = layout
        self.lister = Lister(host, self.attempts)
        self._commands = AttemptCommands(self.enter + _FUNCTIONS)
        self._attempts: str | None = None
        self._uploads: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by destination
        self._removing = asyncio.Semaphore(REMOVALS_AT_ONCE)

    async def close(self) -> None:
        await self.lister.forget()
        await self.host.close()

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

    async def hold_lease(self, holder: str, seconds: float) -> None:
        # The host's clock is read in whole seconds, so one is added.
        whole_seconds = min(int(seconds), MAX_LEASE_SECONDS) + 1 if seconds else 0
        values = {"seconds": whole_seconds, "most_seconds": MAX_LEASE_SECONDS, "held_code": _LEASE_HELD}
        result = await self.host.run(self.enter + with_values("workspace/lease.sh", holder=holder, **values))
        if result.code != _LEASE_HELD:
            result.checked(f"take the lease in {self.layout.root}")
        elif seconds:
            raise LeaseHeldError(
                f"{self.layout.root} is held by another daemon: {escaped(result.text.strip())}"
            )

    async def write_jobs(self, bundles: Sequence[Bundle]) -> None:
        """Make the attempts' folders, with their scripts and secrets. Each job unpacks the source itself."""
        jobs = [f"attempts/{bundle.launch.mark}" for bundle in bundles]
        folders = {f"{job}/{name}" for job in jobs for name in ("out", "job")}
        folders |= {self.layout.shared(bundle.launch.shared_owner) for bundle in bundles}
        folders |= {self.layout.cache(bundle.launch.cache) for bundle in bundles}
        lines = ["set -e", join(["mkdir", "-p", *folders])]
        for job, bundle in zip(jobs, bundles, strict=True):
            lines += _file_commands(f"{job}/job", bundle.files)
        lines += [join(["chmod", "u+x", *(f"{job}/job/script" for job in jobs)]), "umask 077"]
        for bundle in bundles:
            if bundle.private:
                private = self.layout.private(bundle.launch.mark)
                lines += [join(["mkdir", "-p", private]), *_file_commands(private, bundle.private)]
        await self.write("\n".join(lines))

    async def upload(self, request_id: str, archive: Path) -> None:
        """Copy an archive into the request's folder, unless it is there. Different ones go side by side."""
        destination = self.layout.archive(request_id, archive)
        async with self._uploads.setdefault(destination, asyncio.Lock()):
            folder = quote(self.layout.request(request_id))
            present = (await self.write(f"mkdir -p {folder} && ls {folder}")).split()
            if destination.rpartition("/")[2] in present:
                return
            partial = f"{destination}.{uuid4().hex[:8]}"
            await self.put(archive, partial)
            await self.write(join(["mv", partial, destination]))

    async def put(self, file: Path, destination: str) -> None:
        is_large = (await asyncio.to_thread(file.stat)).st_size > BULK_BYTES
        try:
            await (self.host.bulk if is_large else self.host).put(file, destination)
        except UnavailableError:
            # SFTP calls a full disk a mere "Failure". A write from the shell gives the cause.
            await self.write(f'{_FUNCTIONS}probe_space; code=$?; rm -f {quote(destination)}; exit "$code"')
            raise

    async def write(self, script: str) -> str:
        result = await self.host.run(self.enter + script)
        if error := self.full_error(result):
            raise error
        return result.checked(f"write to {self.layout.root}")

    def full_error(self, result: Result) -> HostError | None:
        if result.code and (cause := _FULL.search(result.complaint)):
            return HostError(f"The workspace {self.layout.workspace} is full: {cause[0]}", _MAKE_ROOM)
        return None

    async def diagnose(self) -> Diagnosis:
        """Make a link and write some data, as jobs do."""
        result = await self.host.run(f"{self.enter}{_FUNCTIONS}ln -s . link-$$ && rm link-$$ && probe_space")
        if error := self.full_error(result):
            return Diagnosis("workspace", "failure", error.detail, error.fix)
        if result.code:
            fix = "Set `workspace` to a folder that the job user can write and make links in."
            return Diagnosis("workspace", "failure", result.complaint, fix)
        return Diagnosis("workspace", "ok", f"{self.layout.root} can be written")

    async def claims(self, marks: Iterable[str], revoke: Collection[str] = ()) -> dict[str, str | Failed]:
        """The id of the job that holds each attempt. One that is revoked before a job claims it can never run."""
        commands = _on_each("read_claim", marks) | _on_each("revoke_claim", revoke)
        claims = await self._commands.run(self.host, commands)
        return {
            mark: text if isinstance(text, Failed) else text.strip() for mark, text in claims.items() if text
        }

    async def give_go_ahead(self, marks: Iterable[str]) -> dict[str, bool | Failed]:
        """Whether each attempt got it. One that has given up waiting can never run."""
        said = await self._commands.run(self.host, _on_each("give_go_ahead", marks))
        return {
            mark: text if isinstance(text, Failed) else text.strip() != "late" for mark, text in said.items()
        }

    async def markers_of(self, mark: str) -> Markers:
        return read_markers((await self.lister.list_one(mark, [output_root(mark)])).entries)

    async def markers(self, marks: Sequence[str]) -> dict[str, Markers | Failed]:
        try:
            found = await self.lister.list_each({mark: [output_root(mark)] for mark in marks})
        except UnavailableError as error:
            return dict.fromkeys(marks, Failed(str(error)))
        slow = Failed("Its folder is slow to list")
        listings = {m: found.get(m) or self.lister.latest(m, [output_root(m)]) or slow for m in marks}
        return {
            mark: each if isinstance(each, Failed) else read_markers(each.entries)
            for mark, each in listings.items()
        }

    async def read_each(self, function: str, marks: Collection[str]) -> Mapping[str, str | Failed]:
        """What one of folder.sh's functions prints for each attempt."""
        try:
            return await self._commands.run(self.host, _on_each(function, marks))
        except UnavailableError as error:
            return dict.fromkeys(marks, Failed(str(error)))

    async def cancel_steps(self, allocations: Mapping[str, str]) -> dict[str, Failed]:
        """Takes the mark of each step's allocation, by the step's mark."""
        commands = {mark: _on_attempt("cancel_step", mark, within) for mark, within in allocations.items()}
        return _failures(await self._commands.run(self.host, commands))

    async def forget_secrets(self, marks: Iterable[str]) -> dict[str, Failed]:
        return _failures(await self._commands.run(self.host, _on_each("forget_secrets", marks)))

    async def trim(self, request_id: str, marks: Iterable[str]) -> dict[str, Failed]:
        """Remove the request's archives, and what is unchanged of these attempts' copies of the repository."""
        commands = {request_id: join(["delete_archives", f"requests/{request_id}"])}
        return await self._remove(commands | _on_each("trim", marks))

    async def is_whole(self, mark: str) -> bool:
        return (await self.host.bulk.run(self.enter + _FUNCTIONS + _on_attempt("is_whole", mark))).code == 0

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

    async def remove(self, leftovers: Sequence[Leftover]) -> dict[str, Failed]:
        """Delete the workspaces among them. Failures are by the leftover's name."""
        paths = [leftover.name for leftover in leftovers if leftover.kind == "workspace"]
        parents = (self.layout.attempt(""), self.layout.request(""))
        for path in paths:
            parent, slash, name = path.rpartition("/")
            if parent + slash not in parents or name in ("", ".", ".."):
                raise ValueError(f"{path} is not a workspace of this instance")
        return await self._remove({path: join(["delete", path]) for path in paths})

    async def remove_root(self) -> None:
        """For an instance that will never come back, as a trial's."""
        script = _FUNCTIONS + join(["delete", self.layout.root])
        (await self.host.run(script, REMOVE_ROOT_SECONDS)).checked("remove files")

    async def _remove(self, commands: Mapping[str, str]) -> dict[str, Failed]:
        if not commands:  # spares the wait for other removals
            return {}
        async with self._removing:
            return _failures(await self._commands.run(self.host.bulk, commands, REMOVE_SECONDS))


def output_root(mark: str) -> Root:
    """The folder that holds an attempt's logs and markers."""
    return Root(f"{mark}/out", 1)


def _on_attempt(function: str, *marks: str) -> str:
    """A call of one of folder.sh's functions."""
    return join([function, *(f"attempts/{mark}" for mark in marks)])


def _on_each(function: str, marks: Iterable[str]) -> dict[str, str]:
    return {mark: _on_attempt(function, mark) for mark in marks}


def _failures(results: Mapping[str, str | Failed]) -> dict[str, Failed]:
    return {key: result for key, result in results.items() if isinstance(result, Failed)}


def _file_commands(folder: str, files: Mapping[str, str]) -> list[str]:
    """`printf` is built into bash, so the text is on no command line."""
    return [f"printf %s {quote(text)} >{quote(f'{folder}/{name}')}" for name, text in files.items()]
