"""Serves a folder as a repository: its files as they are at the start, less what git ignores."""

import os
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path

from runferry.errors import InputError
from runferry.sandbox.commits import SYMLINK, Commit, File, Files
from runferry.sandbox.git_folder import GitFolder, GitHistory, git
from runferry.sandbox.records import StoredRepository
from runferry.sandbox.world import World

MAX_FILES = 100_000
MAX_MEGABYTES = 500
SHA1_DIGITS = 40


def add_folder(
    world: World, full_name: str, folder: Path, *, without: Collection[Path] = (), follow_edits: bool = True
) -> StoredRepository:
    """It is private, so that the host's other users cannot download it. Blocks while it reads.

    Its commit is the folder's own HEAD, or one on top of that with the uncommitted changes. With `follow_edits`, it
    takes no request once a file was added, edited or removed.
    """
    repo = world.add_repository(full_name, {}, private=True)
    history = repo.git_folder.history = _history(folder)
    files = read_folder(folder, repo.git_folder, without)
    commit = Commit(files, (), "Uncommitted changes", world.now(), history.head if history else "")
    if history and history.tree == commit.tree:
        commit.sha = history.head
    if follow_edits:
        before = {name: _version(folder / name) for name in files}
        repo.edited_files = lambda: _changed(folder.resolve(), without, before)
    repo.refs, repo.commits = {f"refs/heads/{repo.default_branch}": commit}, {commit.sha: commit}
    return repo


def _history(folder: Path) -> GitHistory | None:
    """None unless the folder is the top of a repository that has a commit."""
    asked = ("--show-prefix", "HEAD", "HEAD^{tree}", "--git-path", "objects", "--git-path", "shallow")
    listing = ("--format=%(refname) %(objectname)", "refs/heads", "refs/remotes/origin", "refs/tags")
    try:
        below, head, tree, objects, shallow = os.fsdecode(git("rev-parse", *asked, cwd=folder)).splitlines()
        lines = os.fsdecode(git("for-each-ref", *listing, cwd=folder)).split("\n")[:-1]
    except (subprocess.CalledProcessError, ValueError):
        return None
    if below or len(head) != SHA1_DIGITS:
        return None
    # The remote's branches come later in the list, and so win over local ones of the same name.
    refs = dict(line.replace("refs/remotes/origin/", "refs/heads/", 1).split(" ") for line in lines)
    refs.pop("refs/heads/HEAD", None)
    ends = (folder / shallow).read_bytes() if (folder / shallow).exists() else b""
    return GitHistory(head, tree, refs, (folder / objects).resolve(), ends)


def read_folder(folder: Path, store: GitFolder, without: Collection[Path] = ()) -> Files:
    folder = folder.resolve()
    try:
        paths = _served(folder, without)
        _check_size(folder, paths)
        links = {path: File(os.fsencode(path.readlink()), SYMLINK) for path in paths if path.is_symlink()}
        regular = [path for path in paths if path not in links]
        files = links | dict(zip(regular, store.store_files(regular), strict=True))
        return {path.relative_to(folder).as_posix(): file for path, file in files.items()}
    except subprocess.CalledProcessError as error:
        raise InputError(f"Cannot read {folder}: {os.fsdecode(error.stderr).strip()}") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from None


def _served(folder: Path, without: Collection[Path]) -> list[Path]:
    left_out = [path.resolve() for path in without]
    kept = (path for path in _list(folder) if not any(path.is_relative_to(out) for out in left_out))
    return list(islice(kept, MAX_FILES + 1))


def _changed(folder: Path, without: Collection[Path], before: Mapping[str, object]) -> list[str]:
    names = {*before, *(path.relative_to(folder).as_posix() for path in _served(folder, without))}
    return sorted(name for name in names if _version(folder / name) != before.get(name))


def _list(folder: Path) -> Iterator[Path]:
    for name in _names(folder):
        path = folder / name
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():  # a submodule, or a repository of its own
            yield from _list(path)


def _names(folder: Path) -> list[str]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    try:
        output = git(*listing, cwd=folder)
    except subprocess.CalledProcessError:
        output = b""
    if not output:  # no repository, or one that ignores this whole folder: its own .gitignore still counts
        with tempfile.TemporaryDirectory() as empty:
            git("init", "--quiet", "--bare", empty)
            output = git(f"--git-dir={empty}", "--work-tree=.", *listing, cwd=folder)
    return sorted({os.fsdecode(name) for name in output.split(b"\0") if name})


def _check_size(folder: Path, paths: list[Path]) -> None:
    advice = "Start in a smaller folder, or list what jobs do not need in .gitignore"
    if len(paths) > MAX_FILES:
        raise InputError(f"{folder} holds more than {MAX_FILES:,} files. {advice}")
    sizes = {path: path.lstat().st_size for path in paths}
    if sum(sizes.values()) > MAX_MEGABYTES * 1024 * 1024:
        largest = max(sizes, key=sizes.__getitem__).relative_to(folder)
        raise InputError(
            f"{folder} holds more than {MAX_MEGABYTES} MB; its largest file is {largest}. {advice}"
        )


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
