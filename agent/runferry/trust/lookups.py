"""Questions that admission asks GitHub, to which "there is no such thing" is an answer."""

from typing import Any
from urllib.parse import quote

from runferry.errors import InputError
from runferry.github.api import Api, Params
from runferry.github.errors import RejectedError
from runferry.model.data.origin import Repository


async def look_up(api: Api, repository: Repository, path: str, params: Params | None = None) -> Any:
    """None if GitHub has nothing at that path."""
    try:
        return await api.get(repository, path, params)
    except RejectedError as error:
        if error.status in (404, 422):
            return None
        if error.status == 403:
            raise InputError(f"origin: the App lacks a permission to read {path}. {error}") from None
        raise


async def can_write(api: Api, repository: Repository, login: str) -> bool:
    access = await look_up(api, repository, f"/collaborators/{quote(login)}/permission")
    return access is not None and access["permission"] in ("write", "admin")
