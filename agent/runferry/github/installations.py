"""Which repositories the App is installed on."""

from collections.abc import Collection
from typing import Any

from runferry.errors import UnavailableError
from runferry.github.api import Api
from runferry.github.budget import Priority
from runferry.model.data.origin import Repository

MAX_PAGES = 100


class Installations:
    """Lists the App's repositories. It asks with ETags, so that looking again costs no quota."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._pages: dict[tuple[int, int], tuple[str | None, list[Repository]]] = {}
        self._known: dict[int, list[Repository]] = {}
        self.unanswered: dict[str, UnavailableError] = {}  # by owner, whose repositories are as last known

    async def repositories(self, owners: Collection[str]) -> list[Repository]:
        """`owners` are in lower case. Anyone can install a public App, so other accounts are passed over."""
        found = []
        self.unanswered = {}
        for page in range(1, MAX_PAGES):
            response = await self._api.as_app("GET", f"/app/installations?per_page=100&page={page}")
            for installation in response.json():
                owner = (installation["account"] or {}).get("login", "").lower()
                if owner in owners and not installation.get("suspended_at"):
                    found += await self._latest_of(owner, installation["id"])
            if not response.has_next_page:
                break
        self._api.installations |= {repository.id: repository.installation for repository in found}
        return found

    async def _latest_of(self, owner: str, installation: int) -> list[Repository]:
        try:
            self._known[installation] = await self._repositories_of(installation)
        except UnavailableError as error:
            self.unanswered[owner] = error
        return self._known.get(installation, [])

    async def _repositories_of(self, installation: int) -> list[Repository]:
        found = []
        for page in range(1, MAX_PAGES):
            etag, repositories = self._pages.get((installation, page), (None, []))
            address = f"/installation/repositories?per_page=100&page={page}"
            response = await self._api.as_installation(
                installation, "GET", address, priority=Priority.POLL, etag=etag
            )
            if response.status != 304:
                repositories = [_repository(each, installation) for each in response.json()["repositories"]]
                self._pages[installation, page] = (response.headers.get("etag"), repositories)
            found += repositories
            if len(repositories) < 100:
                break
        return found


def _repository(described: dict[str, Any], installation: int) -> Repository:
    same = {name: described[name] for name in ("id", "node_id", "private", "html_url", "default_branch")}
    return Repository(name=described["full_name"], installation=installation, **same)
