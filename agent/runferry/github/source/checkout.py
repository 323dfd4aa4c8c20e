"""Makes the repository that actions/checkout would make. It holds no credential."""

import asyncio
import os
import re
import shutil
from pathlib import Path

from yarl import URL

from runferry.errors import InputError, UnavailableError
from runferry.github.source.git import Git, Settings
from runferry.github.source.mirrors import LATEST_TAG, Mirrors, words_in
from runferry.model.data.origin import Origin
from runferry.model.data.plan import Checkout

# git needs a file's pointer to see that it is unchanged. These filters work without git-lfs too.
_LFS_FILTERS = {
    "clean": "command -v git-lfs >/dev/null && exec git-lfs clean -- %f; [ ! -s %f ] || printf "
    "'version https://git-lfs.github.com/spec/v1\\noid sha256:%%.64s\\nsize %%s\\n' \"$(sha256sum)\" $(wc -c <%f)",
    "smudge": "command -v git-lfs >/dev/null && exec git-lfs smudge -- %f; cat",
}


async def check_out(git: Git, mirrors: Mirrors, origin: Origin, checkout: Checkout, folder: Path) -> None:
    """Fill an empty folder.

    The files are written only where submodules or LFS need them. The packs are the mirror's, so they hold
    other commits too.
    """
    await git.run(folder, "init", "--quiet")
    await git.run(folder, "remote", "add", "origin", origin.repository.html_url)
    if origin.branch:
        await git.run(folder, "config", f"branch.{origin.branch}.remote", "origin")
        await git.run(folder, "config", f"branch.{origin.branch}.merge", origin.ref)
    async with mirrors.holding(git, origin, checkout.fetch_depth) as mirror:
        listing = os.fsdecode(await git.run(mirror, "show-ref", "--dereference"))
        fetched = {line.partition(" ")[2]: line.partition(" ")[0] for line in listing.split("\n") if line}
        refs = _refs(origin, checkout.fetch_depth, fetched)
        if ends := await asyncio.to_thread(_fill, folder / ".git", mirror, origin, refs):
            commits = (await git.run(folder, "rev-list", "--all")).decode().split()
            await asyncio.to_thread(_write_shallow, folder / ".git", set(ends).intersection(commits))
        await git.run(folder, "read-tree", "HEAD")
    if checkout.submodules or checkout.lfs:
        await git.run(folder, "checkout-index", "--all", "--index")
    if checkout.submodules:
        await _submodules(git, folder, URL(origin.repository.html_url), checkout.fetch_depth)
    for path in await git_folders(git, folder, checkout) if checkout.lfs else ():
        for name, command in _LFS_FILTERS.items():
            await git.run(folder / path, "config", f"filter.lfs.{name}", command)
        await git.run(
            folder / path, "lfs", "pull", settings=[("filter.lfs.process", "git-lfs filter-process")]
        )


def _refs(origin: Origin, depth: int, fetched: dict[str, str]) -> dict[str, str]:
    """The checkout's refs, from the mirror's. The request's own leads to its commit, wherever it has moved since."""
    refs = {
        name: sha
        for name, sha in fetched.items()
        if not depth and name.startswith(("refs/remotes/", "refs/tags/")) and not name.endswith("^{}")
    }
    if origin.branch:
        own = dict.fromkeys([origin.ref, f"refs/remotes/origin/{origin.branch}"], origin.sha)
    elif origin.ref.startswith("refs/pull/"):
        own = {origin.ref.replace("refs/", "refs/remotes/", 1): origin.sha}
    elif origin.ref.startswith("refs/tags/"):
        tag = LATEST_TAG if depth else origin.ref
        own = {origin.ref: fetched[tag] if fetched.get(f"{tag}^{{}}") == origin.sha else origin.sha}
    else:
        own = {}
    # git cannot have both `fix` and `fix/more`, and one may have replaced the other since.
    return own | {
        name: sha
        for name, sha in refs.items()
        if not any(f"{name}/".startswith(f"{mine}/") or mine.startswith(f"{name}/") for mine in own)
    }


def _fill(git_folder: Path, mirror: Path, origin: Origin, refs: dict[str, str]) -> list[str]:
    """Give a new repository its packs, refs and HEAD. Returns the commits at which the mirror's history ends."""
    shutil.copytree(
        mirror / "objects", git_folder / "objects", copy_function=link_or_copy, dirs_exist_ok=True
    )
    lines = (f"{sha} {name}\n" for name, sha in sorted(refs.items()))
    (git_folder / "packed-refs").write_bytes(os.fsencode("".join(lines)))
    head = f"ref: {origin.ref}" if origin.branch else origin.sha
    (git_folder / "HEAD").write_bytes(os.fsencode(f"{head}\n"))
    ends = words_in(mirror / "shallow")
    _write_shallow(git_folder, set(ends))
    return ends


def _write_shallow(git_folder: Path, commits: set[str]) -> None:
    (git_folder / "shallow").unlink(missing_ok=True)
    if commits:
        (git_folder / "shallow").write_text("".join(f"{sha}\n" for sha in sorted(commits)))


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    """A link needs no room and outlives the original, but not every file system has links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


async def _submodules(git: Git, folder: Path, server: URL, depth: int, rewrites: Settings = ()) -> None:
    """Check out a repository's submodules and theirs.

    Each form of the server's SSH address is fetched over HTTPS. A submodule's own may be relative to its
    parent's, so the parent's `rewrites` hold for it too.
    """
    if not await asyncio.to_thread((folder / ".gitmodules").is_file):
        return
    text = os.fsdecode(await git.run(folder, "config", "--file=.gitmodules", "--list"))
    host = rf"[\w.-]+@(?:ssh\.)?{re.escape(server.host or '')}"
    starts = re.findall(rf"\.url=(ssh://{host}(?::\d+)?/|{host}:/?)", text)
    rewrites = [*rewrites, *((f"url.{server.origin()}/.insteadOf", start) for start in set(starts))]
    extent = [f"--depth={depth}"] if depth else []
    try:
        await git.run(folder, "submodule", "update", "--quiet", "--init", *extent, settings=rewrites)
    except (InputError, UnavailableError) as error:
        if isinstance(error, UnavailableError) and "could not read Username" not in str(error):
            raise
        raise InputError(
            f"a private submodule must be in the operator's `submodules` setting. {error}"
        ) from None
    listing = await git.run(folder, "submodule", "--quiet", "foreach", r'printf "%s\0" "$sm_path"')
    for path in os.fsdecode(listing).split("\0")[:-1]:
        await _submodules(git, folder / path, server, depth, rewrites)


async def git_folders(git: Git, folder: Path, checkout: Checkout) -> dict[str, Path]:
    """Each repository's git folder, by the repository's path: "." and each submodule's."""
    folders = {".": folder / ".git"}
    if checkout.submodules:
        command = r'printf "%s\0%s\0" "$displaypath" "$(cat .git)"'
        listing = await git.run(folder, "submodule", "--quiet", "foreach", "--recursive", command)
        words = os.fsdecode(listing).split("\0")
        for path, link in zip(words[::2], words[1::2], strict=False):
            folders[path] = Path(os.path.normpath(folder / path / link.removeprefix("gitdir: ")))  # noqa: ASYNC240
    return folders
