"""A real source fetcher against the sandbox."""

import tarfile
import time
from itertools import count

from runferry.github.api import Api
from runferry.github.source.fetcher import SourceFetcher
from runferry.github.source.git import GitError
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.plan import Checkout


class SourceSite:
    """A daemon's source fetcher, which can be started anew."""

    def __init__(self, github, transport, folder):
        self.github, self.folder, self._transport, self._numbers = github, folder, transport, count()
        self.mirrors = folder / "mirrors"
        self.restart()

    def restart(self, **housekeeping):
        section = {"app_id": self.github.app_id, "private_key_file": "", "api_url": self.github.api_url}
        config = Config(state_dir=self.folder, github=section, housekeeping=housekeeping)
        api = Api(config.github, self.github.app_key, self._transport, time.time)
        self.fetcher = SourceFetcher(config, api)

    def origin(self, repo=None, ref="refs/heads/main", sha=None):
        repo = repo or self.github.repo
        sha, url = sha or repo.require(ref).sha, f"{self.github.url}/{repo.full_name}"
        known = Repository(
            id=repo.id, name=repo.full_name, installation=self.github.installation().id, html_url=url
        )
        return Origin(repository=known, sha=sha, head_sha=sha, ref=ref, event="push", actor="a")

    async def source(self, origin=None, **checkout):
        archive = self.folder / f"request-{next(self._numbers)}/source.tar.gz"
        return await self.fetcher.fetch(origin or self.origin(), Checkout(**checkout), (), archive)

    async def unpacked(self, origin=None, **checkout):
        """As on a target without git. The daemon would try again, as this does once."""
        try:
            await (source := await self.source(origin, **checkout)).make_archives()
        except GitError:
            await (source := await self.source(origin, **checkout)).make_archives()
        work = source.paths.archive.with_name("work")
        for archive in (source.paths.archive, source.paths.files):
            with tarfile.open(archive) as tar:
                tar.extractall(work, filter="tar")
        [top] = work.iterdir()
        return top
