"""Makes the working copy that actions/checkout would make, and packs it for the targets."""

import asyncio
import re
import tarfile
from pathlib import Path

from runferry.errors import InputError
from runferry.github.source.git import Git
from runferry.github.source.mirrors import Mirrors
from runferry.model.data.origin import Origin
from runferry.model.data.plan import Checkout

TOP_FOLDER = "source"
LARGE_BYTES = 1 << 20
# FETCH_HEAD names the mirror's path, and LFS keeps a second copy of each large file.
_NOT_PACKED = re.compile(r"[^/]+/\.git/(FETCH_HEAD|(modules/.+/)?lfs/objects)")


async def check_out(git: Git, mirrors: Mirrors, origin: Origin, checkout: Checkout, folder: Path) -> None:
    """Fill an empty folder. Its repository holds no credential, and nothing that the job did not ask for."""
    await git.run(folder, "init", "--quiet")
    await git.run(folder, "remote", "add", "origin", origin.repository.html_url)
    await mirrors.copy(git, origin, checkout.fetch_depth, folder)
    for arguments in _head_commands(origin, checkout):
        await git.run(folder, *arguments)
    if checkout.submodules:
        depth = [f"--depth={checkout.fetch_depth}"] if checkout.fetch_depth else []
        try:
            await git.run(folder, "submodule", "update", "--quiet", "--init", "--recursive", *depth)
        except InputError as error:
            raise InputError(
                f"a private submodule must be in the operator's `submodules` setting. {error}"
            ) from None
    if checkout.lfs:
        await git.run(folder, "lfs", "install", "--local", "--skip-repo")
        await git.run(folder, "lfs", "pull")
    if checkout.lfs and checkout.submodules:
        in_each = "git lfs install --local --skip-repo && git lfs pull"
        await git.run(folder, "submodule", "foreach", "--recursive", in_each)


def _head_commands(origin: Origin, checkout: Checkout) -> list[tuple[str, ...]]:
    """A branch is checked out and tracks its remote branch. For all else, HEAD is detached."""
    if origin.branch:
        remote = f"refs/remotes/origin/{origin.branch}"
        return [("update-ref", remote, origin.sha), ("checkout", "--quiet", "-B", origin.branch, remote)]
    detach = ("checkout", "--quiet", "--detach", origin.sha)
    if origin.ref.startswith("refs/pull/"):
        return [("update-ref", origin.ref.replace("refs/", "refs/remotes/", 1), origin.sha), detach]
    if origin.ref.startswith("refs/tags/") and checkout.fetch_depth:  # the whole history has the real tag
        return [("update-ref", origin.ref, origin.sha), detach]
    return [detach]


async def pack(git: Git, folder: Path, archive: Path) -> None:
    def prepared(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if _NOT_PACKED.fullmatch(member.name):
            return None
        if member.size > LARGE_BYTES:
            git.require_room(folder, member.size)
        member.mode = 0o775 if member.mode & 0o100 else 0o664  # as in GitHub's tarballs
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mtime = int(member.mtime)  # a fraction would cost each file a second header
        return member

    def write() -> None:
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            tar.add(folder, TOP_FOLDER, filter=prepared)

    await asyncio.to_thread(write)
