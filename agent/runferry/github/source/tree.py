"""Asks GitHub for a commit's tree. Unlike a mirror, that answers before the fetch, and where there is no git."""

import asyncio

from runferry.github.api import Api
from runferry.github.budget import Priority
from runferry.github.transport import Response
from runferry.model.data.origin import Origin
from runferry.model.data.tree import Tree, TreeEntry


async def read_tree(api: Api, origin: Origin, deep: bool) -> Tree | None:
    """GitHub lists at most 100,000 entries or 7 MB. Past that the tree is not deep, or at the worst None."""
    params = {"recursive": 1} if deep else None
    path = f"/git/trees/{origin.sha}"
    response = await api.read(origin.repository, path, params, priority=Priority.ADMISSION)
    tree = await asyncio.to_thread(_parse, response, deep)
    return await read_tree(api, origin, deep=False) if deep and tree is None else tree


def _parse(response: Response, deep: bool) -> Tree | None:
    """The reply's own `sha` is not used, since it may be the commit's id and not the tree's."""
    body = response.json()
    entries = [TreeEntry(each["path"], each["mode"], each["type"], each["sha"]) for each in body["tree"]]
    return None if body["truncated"] else Tree(entries, deep)
