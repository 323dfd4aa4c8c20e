"""Sources without git, since no program can run on virtual time."""

from runferry.errors import UnavailableError
from runferry.github.source.fetcher import SourceFetcher
from runferry.github.transport import API_HEADERS


class SimulatedSources(SourceFetcher):
    """Takes the sandbox's tarball, so that a fetch still meets GitHub's delays and faults."""

    async def fetch(self, origin, checkout, also_readable, destination):
        if not destination.exists():
            redirect = await self._api.read(origin.repository, f"/tarball/{origin.sha}")
            response = await self._api.transport.send(
                "GET", redirect.headers.get("location", ""), API_HEADERS
            )
            if response.status != 200:
                raise UnavailableError(f"The download got {response.status}")
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(response.body)
