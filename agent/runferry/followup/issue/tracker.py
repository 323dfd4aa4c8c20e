"""GitHub's side of the failure issue. Creating is not idempotent there, so every write can be found again."""

import asyncio
from http import HTTPStatus
from typing import Any

from runferry.errors import UnavailableError
from runferry.followup.conditions import series_of
from runferry.followup.context import Context
from runferry.github.transport import LimitedError, RejectedError
from runferry.model.common.base import Value
from runferry.model.data.state import Followup, Request

SETTLE_SECONDS = 45  # by when a write that got no answer shows in GitHub's lists, if it was made
LOOK_SECONDS = 5


class OpenIssue(Value):
    """The fields of an issue on GitHub that are used here."""

    number: int
    html_url: str
    created_at: str


class IssueTracker:
    """The issue of a request's run file and branch. Hold `lock` around whatever belongs together."""

    def __init__(self, context: Context, request: Request) -> None:
        self._context = context
        self._request = request
        self._repository = request.origin.repository
        self._series = series_of(request)
        self._number_key = f"issue:{self._series}"
        self.lock = context.locks[self._number_key]

    async def find(self) -> OpenIssue | None:
        """The open issue, if there is one. Its number is remembered, since GitHub's lists lag behind its writes."""
        api, record = self._context.api, self._context.record
        remembered = record.get_value(self._number_key)
        found = await self._read(remembered) if remembered else None
        if found is None or not self._is_here(found):  # transferred, or the repository has a new name
            query = {"state": "open", "creator": await api.login(), "direction": "asc"}
            found = await self._look("/issues", query, self._series, closed=None if found else remembered)
        if found is None:
            return None
        record.set_value(self._number_key, found["number"])
        return OpenIssue.model_validate(found)

    async def create(self, title: str, body: str, label: str | None) -> OpenIssue:
        fields = {"title": title, "labels": [label] if label else []}
        issue = OpenIssue.model_validate(await self._post("/issues", self._series, body, fields))
        self._context.record.set_value(self._number_key, issue.number)
        return issue

    async def rewrite(self, number: int, body: str) -> None:
        await self._patch(number, {"body": f"{_marker(self._series)}\n{body}"})

    async def close(self, number: int) -> None:
        await self._patch(number, {"state": "closed", "state_reason": "completed"})

    async def comment_once(self, followup: Followup, number: int, name: str, body: str) -> str:
        """Returns the comment's address."""
        if "comment" not in followup.memo:
            path = f"/issues/{number}/comments"
            comment = await self._look(path, {}, name) or await self._post(path, name, body, {})
            followup.memo["comment"] = comment["html_url"]
            self._context.record.save(self._request)
        return str(followup.memo["comment"])

    async def _read(self, number: int) -> Any:
        try:
            issue = await self._context.api.get(self._repository, f"/issues/{number}")
        except RejectedError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):  # deleted
                return None
            raise
        return issue if issue["state"] == "open" else None

    def _is_here(self, issue: Any) -> bool:
        return f"/{self._repository.name}/issues/".lower() in issue["html_url"].lower()

    async def _look(self, path: str, query: dict[str, str], name: str, closed: int | None = None) -> Any:
        """What the App wrote under this name, waiting out a write whose answer never came."""
        context, key = self._context, f"unanswered:{name}"
        waited = 0
        while True:
            sent_at = context.record.get_value(key)
            settled = sent_at is None or max(context.clock() - sent_at, waited) >= SETTLE_SECONDS
            found = await self._search(path, query, name, closed)
            if found or settled:
                context.record.set_value(key, None)
                return found
            await asyncio.sleep(LOOK_SECONDS)
            waited += LOOK_SECONDS

    async def _search(self, path: str, query: dict[str, str], name: str, closed: int | None) -> Any:
        login = await self._context.api.login()
        async for page in self._context.api.pages(self._repository, path, query):
            for item in page:
                by_app = (item["user"] or {}).get("login") == login
                stale = closed is not None and item["number"] == closed
                if by_app and not stale and (item["body"] or "").startswith(_marker(name)):
                    return item
        return None

    async def _post(self, path: str, name: str, body: str, fields: dict[str, Any]) -> Any:
        """The caller notes the result before its next await, so one commit holds that and the write's end."""
        context, key = self._context, f"unanswered:{name}"
        context.record.set_value(key, context.clock())
        await context.record.commit()
        content = {**fields, "body": f"{_marker(name)}\n{body}"}
        try:
            created = await context.api.write(self._repository, "POST", path, content)
        except (LimitedError, RejectedError):
            context.record.set_value(key, None)
            raise
        except UnavailableError:
            context.record.set_value(key, context.clock())
            raise
        context.record.set_value(key, None)
        return created

    async def _patch(self, number: int, change: dict[str, str]) -> None:
        await self._context.api.write(self._repository, "PATCH", f"/issues/{number}", change)


def _marker(name: str) -> str:
    return f"<!-- runferry:{name} -->"
