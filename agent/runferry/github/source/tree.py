"""Reads from a mirror what `reuse` must know of a commit: its files, its links, and the variables that it names."""

import asyncio
import re
from collections import defaultdict
from pathlib import Path

from runferry.github.source.git import Git
from runferry.model.data.origin import Origin
from runferry.model.data.tree import LINK, Tree, TreeEntry

NO_MATCH = 1  # an exit code of `git grep`


async def read_tree(git: Git, mirror: Path, origin: Origin) -> Tree:
    entries = await asyncio.to_thread(_entries, await git.run(mirror, "ls-tree", "-r", "-z", origin.sha))
    links = [entry for entry in entries if entry.mode == LINK]
    ids = "".join(f"{entry.sha}\n" for entry in links).encode()
    texts = _text(await git.run(mirror, "cat-file", "--batch=%(objecttype) ", stdin=ids)) if links else ""
    targets = re.findall(r"blob \n(.*?)\n(?=blob \n|\Z)", texts, re.DOTALL)
    names = f"GITHUB_({'|'.join(origin.context()).upper()})"
    found = await git.run(mirror, "grep", "-aowzE", names, origin.sha, also_ok=NO_MATCH)
    variables = await asyncio.to_thread(_variables, found)
    return Tree(entries, {entry.path: each for entry, each in zip(links, targets, strict=False)}, variables)


def _entries(listing: bytes) -> list[TreeEntry]:
    rows = (row.partition("\t") for row in _text(listing).split("\0") if row)
    return [TreeEntry(path, facts.split()[0], facts.split()[2]) for facts, _, path in rows]


def _variables(found: bytes) -> dict[str, set[str]]:
    variables = defaultdict(set)
    for match in re.finditer(r"[0-9a-f]+:([^\0]*)\0(\w+)\n", _text(found)):
        variables[match[1]].add(match[2])
    return variables


def _text(output: bytes) -> str:
    return output.decode(errors="backslashreplace")
