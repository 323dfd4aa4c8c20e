"""Gets a request's source from GitHub with git."""

import asyncio
import re
import shutil
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from runferry.errors import InputError, RunferryError
from runferry.github.api import Api
from runferry.github.source.checkout import check_out, git_folders
from runferry.github.source.git import OLDEST_GIT, Git, GitError
from runferry.github.source.mirrors import Mirrors, read_tree
from runferry.github.source.source import GitSource, key_of, make_empty_folder
from runferry.github.transport import RejectedError
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.plan import Checkout
from runferry.model.data.source_paths import SourcePaths
from runferry.model.data.tree import Tree
from runferry.model.rules.caches import cache_name

ANSWER_SECONDS = 20  # for `doctor`, since a firewall may drop a connection silently
PAUSES_SECONDS = (1, 2, 4, 8)  # between tries that fail for no known reason; then the jobs fail
# How git and git-lfs tell of a 401, 403 or 404.
_TOKEN_REFUSED = re.compile(r"could not read Username|Authorization error|error: 403|not found")

T = TypeVar("T")


class _TokenRefusedError(RejectedError):
    """git's failure, in the form in which `Api` knows a refused token."""


class SourceFetcher:
    """Fetches the sources of all requests."""

    def __init__(self, config: Config, api: Api) -> None:
        self._api = api
        self._min_free_mb = config.housekeeping.min_free_mb
        self.mirrors = Mirrors(
            config.state_dir / "mirrors", config.housekeeping.max_mirror_mb, Git(self._min_free_mb)
        )
        self._making: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

    async def fetch(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], archive: Path
    ) -> GitSource:
        """Make the checkout, whole or not at all, unless it is there. Raises InputError if trying again is useless."""
        paths, pauses = SourcePaths(archive), list(PAUSES_SECONDS)
        discard_mirror = partial(self.mirrors.discard, origin.repository, checkout.fetch_depth)
        async with self._making.setdefault(archive, asyncio.Lock()):
            while not await asyncio.to_thread(paths.checkout.exists):
                try:
                    await self._make(origin, checkout, also_readable, paths)
                except GitError as error:
                    if not pauses:
                        raise InputError(str(error)) from None
                    await discard_mirror(str(error))
                    await asyncio.sleep(pauses.pop(0))
        git, store = Git(self._min_free_mb), cache_name(archive.name.partition(".")[0], origin)
        key = await asyncio.to_thread(
            key_of, paths.checkout / ".git", store, checkout, origin.repository.html_url
        )
        folders = await git_folders(git, paths.checkout, checkout)
        return GitSource(paths, git, folders, key, store, checkout.lfs, discard_mirror)

    async def read_tree(self, origin: Origin) -> Tree:
        """This fetches the commit into the mirror, where the request's checkout then finds it."""

        async def read(git: Git) -> Tree:
            async with self.mirrors.holding(git, origin) as mirror:
                return await read_tree(git, mirror, origin)

        return await self._with_git(origin.repository, read)

    async def obstacle(self, repository: Repository) -> str | None:
        """For `doctor`: why git cannot fetch this repository, if it cannot."""

        async def list_head(git: Git) -> None:
            async with asyncio.timeout(ANSWER_SECONDS):
                await git.run(Path("/"), "ls-remote", "--quiet", f"{repository.html_url}.git", "HEAD")

        try:
            version = (await Git(0).run(Path("/"), "version")).decode().split()[2]
            if [*map(int, version.split(".")[:2])] < [*map(int, OLDEST_GIT.split("."))]:
                return f"the daemon's host has git {version}"
            await self._with_git(repository, list_head, needs_room=False)
        except TimeoutError:
            return f"{repository.html_url} gave no answer within {ANSWER_SECONDS} s"
        except RunferryError as error:
            return str(error)
        return None

    async def _make(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], paths: SourcePaths
    ) -> None:
        scratch = paths.archive.with_suffix(".making")

        async def make(git: Git) -> None:
            await asyncio.to_thread(make_empty_folder, scratch)
            await check_out(git, self.mirrors, origin, checkout, scratch)
            await asyncio.to_thread(paths.names.write_bytes, await git.run(scratch, "ls-files", "-z"))

        try:
            await self._with_git(origin.repository, make, also_readable if checkout.submodules else ())
            await asyncio.to_thread(scratch.rename, paths.checkout)
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)

    async def _with_git(
        self,
        repository: Repository,
        work: Callable[[Git], Awaitable[T]],
        also_readable: Sequence[str] = (),
        needs_room: bool = True,
    ) -> T:
        """The work is done again if GitHub may have refused its token only for being new.

        A submodule may name any repository, so the token reads only those that the operator listed.
        """
        names = [name.partition("/")[2] for name in (repository.name, *also_readable)]
        scope = {"repositories": names, "permissions": {"contents": "read"}}

        async def use(token: str) -> T:
            try:
                min_free_mb = self._min_free_mb if needs_room else 0
                return await work(Git(min_free_mb, repository.html_url, token, self._api.config.ca_file))
            except RunferryError as error:
                if not _TOKEN_REFUSED.search(str(error)):
                    raise
                raise _TokenRefusedError(404 if isinstance(error, InputError) else 401, str(error)) from error

        try:
            return await self._api.with_narrow_token(repository, scope, use)
        except _TokenRefusedError as refusal:
            raise InputError(str(refusal.__cause__)) from None
