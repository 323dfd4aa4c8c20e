"""Makes what targets need of a checkout: only the objects that a git store lacks, or else whole archives."""

import asyncio
import hashlib
import os
import shutil
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path

from runferry.github.source.checkout import link_or_copy
from runferry.github.source.git import Git, GitError
from runferry.model.common.files import replacing
from runferry.model.data.source_paths import SourcePaths

TOP_FOLDER = "source"
LARGE_BYTES = 1 << 20
EMPTY_PACK_BYTES = 32
_PACK = ("pack-objects", "--quiet", "--all", "--delta-base-offset")
_NO_METADATA = ("objects", "index", "lfs", "modules", "FETCH_HEAD")


@dataclass
class _Archived:
    """The archives that were last made for one key."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    paths: SourcePaths | None = None


@lru_cache(maxsize=64)
def _archived(requests_folder: Path, key: str) -> _Archived:
    return _Archived()


@dataclass(frozen=True)
class GitSource:
    """One request's checkout on the daemon's disk. It fulfils the targets' `SourceCheckout`."""

    paths: SourcePaths
    git: Git
    git_folders: dict[str, Path]  # by the path of the repository: "." and each submodule's
    key: str
    store: str
    has_lfs: bool
    discard_mirror: Callable[[str], Awaitable[None]]

    async def make_delta(self, had: Collection[str], folder: Path) -> None:
        async with self._discarding_if_damaged():
            for number, path in enumerate(self.git_folders):
                await self._make_thin_pack(path, had, folder / f"{number}.pack")
            large = []
            for path in self.git_folders if self.has_lfs else ():
                top = self.paths.checkout / path
                names = await self.git.run(top, "lfs", "ls-files", "--name-only")
                large += [top / name for name in os.fsdecode(names).split("\n") if name]
            await asyncio.to_thread(self._pack, folder / "metadata.tar.gz", chain(self._metadata(), large))

    async def _make_thin_pack(self, path: str, had: Collection[str], pack: Path) -> None:
        """Pack what the store lacks. Of a shallow repository, it may have a commit without its parents."""
        folder, asked = self.paths.checkout / path, "".join(f"{sha}\n" for sha in had).encode()
        rows = (await self.git.run(folder, "cat-file", "--batch-check", stdin=asked)).decode().splitlines()
        is_shallow = await asyncio.to_thread((self.git_folders[path] / "shallow").exists)
        kinds = ("commit",) if is_shallow else ("commit", "tag")
        known = [sha for sha, kind, *_ in map(str.split, rows) if kind in kinds]
        lines = "".join(f"--shallow {sha}\n" * is_shallow + f"^{sha}\n" for sha in known).encode()
        options = ("--stdout", "--thin", *(["--shallow"] if is_shallow else []))
        with await asyncio.to_thread(pack.open, "wb") as file:
            await self.git.run(folder, *_PACK, *options, stdin=lines, into=file)
            if file.tell() <= EMPTY_PACK_BYTES:
                await asyncio.to_thread(pack.unlink)

    async def make_archives(self) -> None:
        """Make the archives, or link to those that another request made of the same checkout."""
        archived = _archived(self.paths.archive.parents[1], self.key)
        async with archived.lock, self._discarding_if_damaged():
            if archived.paths and not await asyncio.to_thread(self.paths.archive.exists):
                await asyncio.to_thread(self._link_archives, archived.paths)
            if not await asyncio.to_thread(self.paths.archive.exists):
                await self._make_archives()
            archived.paths = self.paths

    def _link_archives(self, other: SourcePaths) -> None:
        with suppress(FileNotFoundError):  # that request has ended
            for name in ("files", "indexes", "archive"):
                with replacing(getattr(self.paths, name)) as draft:
                    link_or_copy(getattr(other, name), draft)

    async def _make_archives(self) -> None:
        """Write out the files and pack the objects anew, since the mirror's packs hold other commits too."""
        for path, git_folder in self.git_folders.items():
            folder = self.paths.checkout / path
            missing = await self.git.run(folder, "ls-files", "-z", "--deleted")
            await self.git.run(folder, "checkout-index", "--index", "-z", "--stdin", stdin=missing)
            await asyncio.to_thread(make_empty_folder, git_folder / "objects/exact")
            await self.git.run(folder, *_PACK, "--window=0", str(git_folder / "objects/exact/pack"))
            for name, value in (("core.checkStat", "minimal"), ("core.trustctime", "false")):
                await self.git.run(folder, "config", name, value)  # a pod without git cannot index inodes
        await asyncio.to_thread(self._write_archives)

    def _write_archives(self) -> None:
        folders = self.git_folders.values()
        indexes = [folder / "index" for folder in folders]
        packs = [pack for folder in folders for pack in (folder / "objects/exact").iterdir()]
        self._pack(self.paths.files, _walk(self.paths.checkout, without=[".git"]))
        self._pack(self.paths.indexes, indexes)
        # Last, since it shows that all are whole. Its packs are compressed already.
        self._pack(self.paths.archive, [*self._metadata(), *indexes, *packs], level=0)

    def _metadata(self) -> Iterator[Path]:
        """What is under .git, but for what grows with the files. A submodule's own .git is a file."""
        for path, git_folder in self.git_folders.items():
            yield self.paths.checkout / path / ".git"
            yield from (git_folder / "objects", git_folder / "objects/pack")
            for entry in git_folder.iterdir():
                # A lock is of a git that is making another target's archives. A copy would stop the job's git.
                if entry.name not in _NO_METADATA and entry.suffix != ".lock":
                    yield from (entry, *_walk(entry))

    def _pack(self, archive: Path, members: Iterable[Path], level: int = 1) -> None:
        def prepared(member: tarfile.TarInfo) -> tarfile.TarInfo:
            if member.size > LARGE_BYTES:
                self.git.require_room(archive.parent, member.size)
            member.mode = 0o775 if member.mode & 0o100 else 0o664
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            member.mtime = int(member.mtime)  # a fraction would cost each file a second header
            return member

        with replacing(archive) as draft, tarfile.open(draft, "w:gz", compresslevel=level) as tar:
            for path in members:
                name = f"{TOP_FOLDER}/{path.relative_to(self.paths.checkout)}"
                name = name.replace("/objects/exact/", "/objects/pack/") if "/.git/" in name else name
                tar.add(path, name, recursive=False, filter=prepared)

    @asynccontextmanager
    async def _discarding_if_damaged(self) -> AsyncIterator[None]:
        """Damage to the mirror's packs shows only when they are read. The next try then fetches afresh."""
        try:
            yield
        except GitError as error:
            await self.discard_mirror(str(error))
            await asyncio.to_thread(shutil.rmtree, self.paths.checkout, ignore_errors=True)
            raise


def key_of(git_folder: Path, *settings: object) -> str:
    """Blocks. Checkouts with the same key are the same in every file and ref."""
    state = [(git_folder / name).read_bytes() for name in ("HEAD", "packed-refs")]
    return hashlib.sha256(repr([*state, *settings]).encode()).hexdigest()[:32]


def _walk(top: Path, without: Collection[str] = ()) -> Iterator[Path]:
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name not in without]
        yield from (Path(folder, name) for name in (*folders, *files) if name not in without)


def make_empty_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
