"""Gets a request's source from GitHub with git, as a .tar.gz with one top folder."""

import asyncio
import shutil
from collections.abc import Sequence
from pathlib import Path

from runferry.errors import InputError, RunferryError
from runferry.event_loop import loop_time
from runferry.github.api import Api
from runferry.github.source.checkout import check_out, pack
from runferry.github.source.git import OLDEST_GIT, Git, GitError
from runferry.github.source.mirrors import Mirrors
from runferry.github.source.tree import read_tree
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.plan import Checkout
from runferry.model.data.tree import Tree

ANSWER_SECONDS = 20  # for `doctor`, since a firewall may drop a connection silently
PAUSES_SECONDS = (1, 2, 4, 8)  # between tries that fail for no known reason; then the jobs fail
TOKEN_SECONDS = 900  # for which a token is used again; GitHub's last an hour


class SourceFetcher:
    """Fetches the sources of all requests."""

    def __init__(self, config: Config, api: Api) -> None:
        self._api = api
        self._min_free_mb = config.housekeeping.min_free_mb
        self.mirrors = Mirrors(
            config.state_dir / "mirrors", config.housekeeping.max_mirror_mb, Git(self._min_free_mb)
        )
        self._tokens: dict[int, tuple[str, float]] = {}  # by repository id, with the loop's time of their end

    async def fetch(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], destination: Path
    ) -> None:
        """Make the file, whole or not at all, unless it is there. Raises InputError if trying again is useless."""
        pauses = list(PAUSES_SECONDS)
        while not await asyncio.to_thread(destination.exists):
            try:
                await self._make(origin, checkout, also_readable, destination)
            except GitError as error:
                if not pauses:
                    raise InputError(str(error)) from None
                await self.mirrors.discard(origin.repository, checkout.fetch_depth, str(error))
                await asyncio.sleep(pauses.pop(0))

    async def read_tree(self, origin: Origin) -> Tree:
        """This fetches the commit into the mirror, where the request's checkout then finds it."""
        repository = origin.repository
        git = Git(
            self._min_free_mb, repository.html_url, await self._token(repository), self._api.config.ca_file
        )
        async with self.mirrors.holding(git, origin) as mirror:
            return await read_tree(git, mirror, origin)

    async def obstacle(self, repository: Repository) -> str | None:
        """For `doctor`: why git cannot fetch this repository, if it cannot."""
        try:
            git = Git(0, repository.html_url, await self._token(repository), self._api.config.ca_file)
            version = (await git.run(Path("/"), "version")).decode().split()[2]
            if [*map(int, version.split(".")[:2])] < [*map(int, OLDEST_GIT.split("."))]:
                return f"the daemon's host has git {version}"
            async with asyncio.timeout(ANSWER_SECONDS):
                await git.run(Path("/"), "ls-remote", "--quiet", f"{repository.html_url}.git", "HEAD")
        except TimeoutError:
            return f"{repository.html_url} gave no answer within {ANSWER_SECONDS} s"
        except RunferryError as error:
            return str(error)
        return None

    async def _make(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], destination: Path
    ) -> None:
        repository, scratch = origin.repository, destination.with_suffix(".making")
        token = await self._token(repository, also_readable if checkout.submodules else ())
        git = Git(self._min_free_mb, repository.html_url, token, self._api.config.ca_file)
        await asyncio.to_thread(_empty, scratch / "checkout")
        try:
            await check_out(git, self.mirrors, origin, checkout, scratch / "checkout")
            await pack(git, scratch / "checkout", scratch / "archive")
            await asyncio.to_thread((scratch / "archive").rename, destination)
        except RunferryError:
            self._tokens.pop(repository.id, None)
            raise
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)

    async def _token(self, repository: Repository, also_readable: Sequence[str] = ()) -> str:
        """A submodule may name any repository, so the token reads only those that the operator listed."""
        token, until = self._tokens.get(repository.id, ("", 0))
        if also_readable or loop_time() >= until:
            names = [name.partition("/")[2] for name in (repository.name, *also_readable)]
            scope = {"repositories": names, "permissions": {"contents": "read"}}
            token = await self._api.narrow_token(repository, scope)
            if not also_readable:
                self._tokens[repository.id] = (token, loop_time() + TOKEN_SECONDS)
        return token


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
