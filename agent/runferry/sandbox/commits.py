"""Commits held in memory, under the ids that git would give them, so that git can fetch them."""

import hashlib
import io
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

PLAIN, EXECUTABLE, SYMLINK, SUBMODULE, FOLDER = "100644", "100755", "120000", "160000", "40000"
AUTHOR = {"name": "Sandbox", "email": "sandbox@example.org"}

GitObjects = dict[str, bytes]


@dataclass(frozen=True, slots=True)
class File:
    """One entry of a commit: a plain file, a link, a submodule or a Git LFS file."""

    content: bytes
    mode: str = PLAIN
    large_content: bytes | None = None  # what a Git LFS pointer stands for

    @classmethod
    def executable(cls, text: str) -> Self:
        return cls(text.encode(), EXECUTABLE)

    @classmethod
    def symlink(cls, target: str) -> Self:
        return cls(target.encode(), SYMLINK)

    @classmethod
    def submodule(cls, sha: str) -> Self:
        return cls(sha.encode(), SUBMODULE)

    @classmethod
    def lfs(cls, content: bytes) -> Self:
        oid = hashlib.sha256(content).hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"
        return cls(pointer.encode(), large_content=content)

    @property
    def size(self) -> int:
        return len(self.content)

    def store(self, objects: GitObjects) -> str:
        return self.content.decode() if self.mode == SUBMODULE else _store(objects, "blob", self.content)


@dataclass(frozen=True, slots=True)
class FileOnDisk:
    """A file of a served folder. A git repository holds its content, so that it takes no memory."""

    read: Callable[[], bytes]
    sha: str
    mode: str
    size: int
    large_content: None = None

    @property
    def content(self) -> bytes:
        return self.read()

    def store(self, objects: GitObjects) -> str:
        return self.sha


AnyFile = File | FileOnDisk
Files = Mapping[str, AnyFile]
Changes = Mapping[str, File | str | bytes | None]  # None deletes


def apply_changes(files: Files, changes: Changes) -> Files:
    result = dict(files)
    for path, change in changes.items():
        if change is None:
            result.pop(path, None)
        elif isinstance(change, File):
            result[path] = change
        else:
            result[path] = File(change.encode() if isinstance(change, str) else change)
    return result


class Commit:
    """A commit with all its files. `outside_parent` is the id of a parent that only a served folder's git has."""

    def __init__(
        self, files: Files, parents: tuple["Commit", ...], message: str, time: float, outside_parent: str = ""
    ) -> None:
        self._outside_parent = outside_parent
        self.files = files
        self.parents = parents
        self.message = message
        self.time = time
        self.tree = store_tree({}, files)
        self.sha = _store({}, "commit", self._text())

    def history(self) -> set["Commit"]:
        """This commit and all before it."""
        seen: set[Commit] = set()
        waiting = [self]
        while waiting:
            commit = waiting.pop()
            if commit not in seen:
                seen.add(commit)
                waiting.extend(commit.parents)
        return seen

    def git_objects(self) -> GitObjects:
        objects: GitObjects = {}
        store_tree(objects, self.files)
        _store(objects, "commit", self._text())
        return objects

    def tarball(self, top: str) -> bytes:
        """As GitHub makes it: one top folder, empty submodules, LFS pointers, no `export-ignore` files."""
        ignored = _export_ignored(self.files)
        kept = {path: file for path, file in self.files.items() if not ignored(path)}
        folders = {str(parent) for path in kept for parent in PurePosixPath(path).parents}
        entries = dict.fromkeys(folders - {"."}, File(b"", FOLDER)) | kept
        buffer = io.BytesIO()
        comment = {"comment": self.sha}
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, pax_headers=comment) as archive:
            self._add(archive, top, File(b"", FOLDER))
            for path in sorted(entries):
                self._add(archive, f"{top}/{path}", entries[path])
        return buffer.getvalue()

    def _add(self, archive: tarfile.TarFile, name: str, file: AnyFile) -> None:
        member = tarfile.TarInfo(name)
        member.mtime = int(self.time)
        member.mode = 0o664 if file.mode == PLAIN else 0o775
        if file.mode in (FOLDER, SUBMODULE):
            member.type = tarfile.DIRTYPE
        elif file.mode == SYMLINK:
            member.type, member.linkname = tarfile.SYMTYPE, file.content.decode(errors="surrogateescape")
        else:
            member.size = file.size
        archive.addfile(member, io.BytesIO(file.content))

    def _text(self) -> bytes:
        signature = f"{AUTHOR['name']} <{AUTHOR['email']}> {int(self.time)} +0000"
        parents = "".join(f"parent {parent.sha}\n" for parent in self.parents)
        parents += f"parent {self._outside_parent}\n" if self._outside_parent else ""
        header = f"tree {self.tree}\n{parents}author {signature}\ncommitter {signature}\n"
        return f"{header}\n{self.message}\n".encode()


def children(files: Files) -> tuple[Files, dict[str, dict[str, AnyFile]]]:
    """The files at the top, and each folder there with the files below it."""
    top: dict[str, AnyFile] = {}
    folders: dict[str, dict[str, AnyFile]] = {}
    for path, file in files.items():
        name, _, rest = path.partition("/")
        if rest:
            folders.setdefault(name, {})[rest] = file
        else:
            top[name] = file
    return top, folders


def store_tree(objects: GitObjects, files: Files) -> str:
    top, folders = children(files)
    entries = {name: (file.mode, file.store(objects)) for name, file in top.items()}
    # git sorts a folder as if its name ended in a slash.
    entries |= {f"{name}/": (FOLDER, store_tree(objects, below)) for name, below in folders.items()}
    encoded = {name.encode(errors="surrogateescape"): entry for name, entry in entries.items()}
    lines = (
        b"%s %s\0%s" % (mode.encode(), name.rstrip(b"/"), bytes.fromhex(sha))
        for name, (mode, sha) in sorted(encoded.items())
    )
    return _store(objects, "tree", b"".join(lines))


def _store(objects: GitObjects, kind: str, content: bytes) -> str:
    data = f"{kind} {len(content)}\0".encode() + content
    sha = hashlib.sha1(data, usedforsecurity=False).hexdigest()
    objects[sha] = data
    return sha


def _export_ignored(files: Files) -> Callable[[str], bool]:
    text = files.get(".gitattributes", File(b"")).content.decode("utf-8-sig", errors="replace")
    rules = [line.split() for line in text.splitlines() if not line.startswith("#")]
    patterns = [words[0].rstrip("/") for words in rules if "export-ignore" in words[1:]]
    anchored = ["/" + pattern.lstrip("/") if "/" in pattern else pattern for pattern in patterns if pattern]

    def ignored(path: str) -> bool:
        rooted = PurePosixPath("/", path)
        return any(part.match(pattern) for pattern in anchored for part in (rooted, *rooted.parents[:-1]))

    return ignored
