"""Keeps a repository of the sandbox in a temporary folder as well, from which git answers fetches."""

import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from runferry.errors import UnavailableError
from runferry.sandbox.commits import EXECUTABLE, PLAIN, Commit, FileOnDisk

TIMEOUT_SECONDS = 120
_PACKED_KINDS = {b"commit": 1, b"tree": 2, b"blob": 3}
_CONFIG = """\
[uploadpack]
allowAnySHA1InWant = true
allowFilter = true
[core] # Loopback is faster than compression, and git's memory should not grow with the repository.
compression = 0
bigFileThreshold = 8m
packedGitWindowSize = 16m
packedGitLimit = 48m
[pack]
window = 0
"""


def git(
    *arguments: str,
    cwd: Path | None = None,
    stdin: bytes = b"",
    protocol: str = "",
    into: IO[bytes] | None = None,
) -> bytes:
    """Returns git's output, unless that goes `into` a file."""
    if not shutil.which("git"):
        raise UnavailableError("The sandbox needs git, which is not on PATH")
    # Inside a git hook, variables such as GIT_DIR would point git at another repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        return subprocess.run(
            ["git", *arguments],
            cwd=cwd,
            env=env | {"GIT_PROTOCOL": protocol},
            input=stdin,
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            check=True,
            timeout=TIMEOUT_SECONDS,
        ).stdout
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"git took more than {TIMEOUT_SECONDS} s in {cwd}") from None


@dataclass(frozen=True)
class GitHistory:
    """What a served folder's own git repository holds. It is only ever read."""

    head: str
    tree: str  # of the head
    refs: Mapping[str, str]  # branches and tags
    objects: Path
    shallow: bytes  # the commits at which a shallow clone ends


class GitFolder:
    """A bare repository that is made at the first fetch, and gets each object once."""

    def __init__(self) -> None:
        self.history: GitHistory | None = None
        self._path: Path | None = None
        self._stored: set[str] = set()
        self._lock = threading.Lock()

    def store_files(self, paths: Sequence[Path]) -> list[FileOnDisk]:
        """Blocks. git copies only the files that the served folder's own repository does not have."""
        with self._lock:
            folder = self._path = self._path or self._create()
        quoted = (re.sub(rb'["\\\n]', lambda found: b"\\%03o" % found[0][0], bytes(path)) for path in paths)
        names = b"".join(b'"%s"\n' % name for name in quoted)
        listing = git("hash-object", "-w", "--no-filters", "--stdin-paths", cwd=folder, stdin=names)
        return [
            FileOnDisk(
                partial(git, "cat-file", "blob", sha, cwd=folder),
                sha,
                EXECUTABLE if status.st_mode & 0o100 else PLAIN,
                status.st_size,
            )
            for sha, status in zip(listing.decode().split(), map(Path.stat, paths), strict=True)
        ]

    def update(self, commits: Iterable[Commit], refs: Mapping[str, str], default_branch: str) -> Path:
        """Blocks. Returns the folder."""
        with self._lock:
            path = self._path = self._path or self._create()
            unstored = [commit for commit in commits if commit.sha not in self._stored]
            objects = {sha: data for commit in unstored for sha, data in commit.git_objects().items()}
            if new := [data for sha, data in objects.items() if sha not in self._stored]:
                git("index-pack", "--stdin", cwd=path, stdin=_pack(new))
            self._stored.update(objects, (commit.sha for commit in unstored))
            every_ref = {**(self.history.refs if self.history else {}), **refs}
            _replace(path / "packed-refs", "".join(f"{sha} {ref}\n" for ref, sha in every_ref.items()))
            _replace(path / "HEAD", f"ref: refs/heads/{default_branch}\n")
            return path

    def _create(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="runferry-sandbox-"))
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        for name in ("refs", "objects/info", "objects/pack"):
            (path / name).mkdir(parents=True)
        (path / "HEAD").write_text("ref: refs/heads/main\n")
        (path / "config").write_text(_CONFIG)
        if self.history:
            (path / "objects/info/alternates").write_bytes(bytes(self.history.objects) + b"\n")
        if self.history and self.history.shallow:
            (path / "shallow").write_bytes(self.history.shallow)
        return path


def _replace(path: Path, text: str) -> None:
    """Another fetch may be reading the file."""
    new = path.with_suffix(".new")
    new.write_bytes(text.encode(errors="surrogateescape"))
    new.replace(path)


def _pack(objects: list[bytes]) -> bytes:
    """git's pack format: a header, each object's kind, size and compressed content, and a checksum."""
    pack = bytearray(b"PACK" + struct.pack(">II", 2, len(objects)))
    for data in objects:
        header, _, content = data.partition(b"\0")
        byte, size = _PACKED_KINDS[header.split()[0]] << 4 | len(content) & 15, len(content) >> 4
        while size:
            pack.append(byte | 128)
            byte, size = size & 127, size >> 7
        pack.append(byte)
        pack += zlib.compress(content, 1)
    pack += hashlib.sha1(pack, usedforsecurity=False).digest()
    return bytes(pack)
