"""GitHub's tarball of a commit, for a daemon that cannot use git, and which of the commit's files it lacks."""

import asyncio
import tarfile
import zlib
from pathlib import Path

from runferry.errors import UnavailableError
from runferry.github.api import Api
from runferry.github.transport import Response
from runferry.model.data.origin import Origin

MAX_TARBALL_BYTES = 4 << 30
MAX_ATTRIBUTES_BYTES = 1 << 20


async def download_tarball(api: Api, origin: Origin, destination: Path) -> list[str]:
    """Returns the paths that `export-ignore` left out.

    The tarball alone cannot tell, since `.gitattributes` often leaves itself out too.
    """
    redirect = await api.read(origin.repository, f"/tarball/{origin.sha}")
    if "location" not in redirect.headers:
        raise UnavailableError(f"GitHub answered {redirect.status} in place of a link to the tarball")
    await api.transport.download(redirect.headers["location"], destination, MAX_TARBALL_BYTES)
    tree = await api.read(origin.repository, f"/git/trees/{origin.sha}", {"recursive": 1})
    try:
        return await asyncio.to_thread(_left_out, destination, tree)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UnavailableError(f"GitHub's tarball is damaged: {error}") from None


def _left_out(tarball: Path, response: Response) -> list[str]:
    tree = response.json()
    listed = [entry["path"] for entry in tree["tree"] if entry["type"] == "blob"]
    present, ignoring = set(), []
    with tarfile.open(tarball, "r|gz") as archive:
        for member in archive:
            path = member.name.partition("/")[2]
            if not member.isdir():
                present.add(path)
            if member.isfile() and member.name.endswith("/.gitattributes"):
                content = archive.extractfile(member)
                if content and b"export-ignore" in content.read(MAX_ATTRIBUTES_BYTES):
                    ignoring.append(f"what {path} names")
    missing = [path for path in listed if path not in present]
    if tree["truncated"]:  # GitHub lists 100,000 entries at most
        return missing or ignoring
    return missing if len(listed) > len(present) else []  # a name that is not UTF-8 differs between the two
