"""Gets a request's source as a .tar.gz with one top folder: a git checkout, or else GitHub's tarball.

The tarball is for a site that has no git, or whose firewall keeps git from GitHub. Its jobs get no `.git`,
and their check says so. A commit of which the tarball lacks files is refused.
"""

import asyncio
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import structlog

from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.event_loop import end_tasks, loop_time
from runferry.github.api import Api
from runferry.github.errors import RejectedError
from runferry.github.source.checkout import check_out, pack
from runferry.github.source.git import Git, basic_login
from runferry.github.source.mirrors import Mirrors
from runferry.github.source.tarball import download_tarball
from runferry.github.transport import API_HEADERS
from runferry.model.common.wording import escaped
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.plan import Checkout

log = structlog.get_logger()

ANSWER_SECONDS = 5  # for the git server's first answer, since a firewall may drop a connection silently
SECOND_LOOK_SECONDS = 1  # the same, for a repository whose last request took the tarball
PAUSES_SECONDS = (1, 2, 4)  # between tries with git, before a request takes the tarball
TOKEN_SECONDS = 900  # for which a token is used again; GitHub's last an hour
TARBALL_LACKS = "Jobs get GitHub's tarball, which has no .git folder and has `export-subst` applied"


class _UnreachableError(UnavailableError):
    """GitHub's git server gave no answer at all."""


class SourceFetcher:
    """Fetches the sources of all requests. Without `use_git` it starts no program, and takes tarballs."""

    def __init__(self, config: Config, api: Api, use_git: bool) -> None:
        self._api = api
        self._use_git = use_git
        self._min_free_mb = config.housekeeping.min_free_mb
        self.mirrors = Mirrors(
            config.state_dir / "mirrors", config.housekeeping.max_mirror_mb, Git(self._min_free_mb)
        )
        self._tokens: dict[int, tuple[str, float]] = {}  # by repository id, with the loop's time of their end
        self._on_tarball: set[int] = set()  # the ids of the repositories whose last request took the tarball

    async def fetch(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], destination: Path
    ) -> str:
        """Make the file, whole or not at all, unless it is there. Returns what its jobs lack, if anything.

        Raises InputError where trying again would not help.
        """
        scratch, note_file = destination.with_suffix(".making"), destination.with_suffix(".note")
        if not await asyncio.to_thread(destination.exists):
            await asyncio.to_thread(_empty, scratch)
            try:
                archive = scratch / "archive"
                note = await self._make(origin, checkout, also_readable, archive)
                await asyncio.to_thread(note_file.write_text, note)  # first, so that no restart loses it
                await asyncio.to_thread(archive.rename, destination)
            finally:
                await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        with suppress(FileNotFoundError):
            return await asyncio.to_thread(note_file.read_text)
        return ""

    async def obstacle(self, repository: Repository) -> str | None:
        """For `doctor`: why git cannot fetch this repository, if it cannot."""
        try:
            await self._probe(repository, token := await self._token(repository))
            listing = ("ls-remote", "--quiet", f"{repository.html_url}.git", "HEAD")
            await Git(0, repository.html_url, token, self._api.config.ca_file).run(Path("/"), *listing)
        except RunferryError as error:
            return str(error)
        return None

    async def _make(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], archive: Path
    ) -> str:
        repository = origin.repository
        try:
            await self._with_git(origin, checkout, also_readable, archive)
        except RunferryError as error:
            if checkout == Checkout():
                return await self._with_tarball(origin, archive, error)
            if isinstance(error, _UnreachableError) and not await self.mirrors.has_fetched(repository):
                raise InputError(
                    f"`fetch-depth`, `submodules` and `lfs` need git to reach GitHub. {error}"
                ) from None
            raise
        self._on_tarball.discard(repository.id)
        return ""

    async def _with_tarball(self, origin: Origin, archive: Path, obstacle: RunferryError) -> str:
        repository = origin.repository
        left_out = await download_tarball(self._api, origin, archive)
        if left_out and isinstance(obstacle, UnavailableError) and await self.mirrors.has_fetched(repository):
            raise obstacle  # git has worked here, so it is worth waiting for
        if repository.id not in self._on_tarball:
            log.warning("source.tarball", repository=repository.name, reason=str(obstacle))
            self._on_tarball.add(repository.id)
        if left_out:
            more = f" and {len(left_out) - 1:,} more" if left_out[1:] else ""
            raise InputError(
                f"`export-ignore` leaves {escaped(left_out[0])}{more} out of GitHub's tarball, so a pass would "
                f"prove too little. A whole checkout needs git: {obstacle}"
            )
        return f"{TARBALL_LACKS}, since git cannot be used: {obstacle}"

    async def _with_git(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], archive: Path
    ) -> None:
        """A short outage must not cost a job its `.git`, and a firewall must not cost each request a long wait."""
        repository = origin.repository
        for pause in () if repository.id in self._on_tarball else PAUSES_SECONDS:
            try:
                return await self._try_git(origin, checkout, also_readable, archive)
            except RejectedError:
                raise
            except _UnreachableError:
                if checkout == Checkout() and not await self.mirrors.has_fetched(repository):
                    raise
            except UnavailableError as error:
                log.info("source.retried", repository=repository.name, reason=str(error))
            await asyncio.sleep(pause)
        return await self._try_git(origin, checkout, also_readable, archive)

    async def _try_git(
        self, origin: Origin, checkout: Checkout, also_readable: Sequence[str], archive: Path
    ) -> None:
        repository, folder = origin.repository, archive.with_name("checkout")
        token = await self._token(repository, also_readable if checkout.submodules else ())
        git = Git(self._min_free_mb, repository.html_url, token, self._api.config.ca_file)
        await asyncio.to_thread(_empty, folder)
        work = asyncio.create_task(check_out(git, self.mirrors, origin, checkout, folder))
        try:
            await self._probe(repository, token)  # beside the work, so that it costs no time
            await work
        except RunferryError:
            self._tokens.pop(repository.id, None)
            raise
        finally:
            await end_tasks(work)
        await pack(git, folder, archive)

    async def _token(self, repository: Repository, also_readable: Sequence[str] = ()) -> str:
        """A submodule may name any repository, so the token reads only those that the operator listed."""
        if not self._use_git or await asyncio.to_thread(shutil.which, "git") is None:
            raise InputError("the daemon's host has no git")
        token, until = self._tokens.get(repository.id, ("", 0))
        if also_readable or loop_time() >= until:
            names = [name.partition("/")[2] for name in (repository.name, *also_readable)]
            scope = {"repositories": names, "permissions": {"contents": "read"}}
            token = await self._api.narrow_token(repository, scope)
            if not also_readable:
                self._tokens[repository.id] = (token, loop_time() + TOKEN_SECONDS)
        return token

    async def _probe(self, repository: Repository, token: str) -> None:
        """Ask what git asks first. git itself would wait for minutes where a firewall drops its connection."""
        url = f"{repository.html_url}.git"
        seconds = SECOND_LOOK_SECONDS if repository.id in self._on_tarball else ANSWER_SECONDS
        headers = {
            "Authorization": basic_login(token),
            "Git-Protocol": "version=2",
            "User-Agent": API_HEADERS["User-Agent"],
        }
        try:
            async with asyncio.timeout(seconds):
                answer = await self._api.transport.send(
                    "GET", f"{url}/info/refs?service=git-upload-pack", headers
                )
        except (TimeoutError, UnavailableError) as error:
            raise _UnreachableError(str(error) or f"{url} gave no answer within {seconds} s") from None
        if answer.status >= 400:
            kind = InputError if answer.status in (403, 404) else UnavailableError
            raise kind(f"{url} answered {answer.status}: {' '.join(answer.message.split())}")


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
