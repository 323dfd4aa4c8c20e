"""Sources without git, since no program can run on virtual time."""

import hashlib
import io
import re
import tarfile
from types import SimpleNamespace

from runferry.errors import UnavailableError
from runferry.github.source.fetcher import SourceFetcher
from runferry.github.transport import API_HEADERS
from runferry.model.data.source_paths import SourcePaths
from runferry.model.data.tree import LINK, Tree, TreeEntry


class SimulatedSources(SourceFetcher):
    """Takes the sandbox's tarball, so that a fetch still meets GitHub's delays and faults."""

    async def fetch(self, origin, checkout, also_readable, destination):
        paths = SourcePaths(destination)
        if not paths.names.exists():
            with tarfile.open(fileobj=io.BytesIO(await self._tarball(origin))) as tar:
                names = [member.name.partition("/")[2] for member in tar if member.isfile()]
            destination.parent.mkdir(parents=True, exist_ok=True)
            paths.names.write_text("".join(f"{name}\0" for name in names))
        return SimpleNamespace(paths=paths)

    async def read_tree(self, origin):
        entries, links, variables = [], {}, {}
        with tarfile.open(fileobj=io.BytesIO(await self._tarball(origin))) as tar:
            for member in (each for each in tar if not each.isdir()):
                path = member.name.partition("/")[2]
                content = member.linkname.encode() or tar.extractfile(member).read()
                mode = LINK if member.issym() else oct(member.mode)
                entries.append(TreeEntry(path, mode, hashlib.sha256(content).hexdigest()))
                links |= {path: member.linkname} if member.issym() else {}
                variables[path] = re.findall(r"\bGITHUB_\w+", content.decode(errors="replace"))
        return Tree(entries, links, variables)

    async def _tarball(self, origin):
        redirect = await self._api.read(origin.repository, f"/tarball/{origin.sha}")
        response = await self._api.transport.send("GET", redirect.headers.get("location", ""), API_HEADERS)
        if response.status != 200:
            raise UnavailableError(f"The download got {response.status}")
        return response.body
