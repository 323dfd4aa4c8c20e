"""What the App has said of one request. Anyone with write access can post a status, so each is checked."""

import math
import re
from datetime import datetime

from runferry.client.api import CallerApi
from runferry.client.request.posting import Posted
from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.github.transport import CONTENT_NOTICE, NOTICE_SECONDS, RejectedError
from runferry.model.common.base import Json
from runferry.model.data.origin import ACTIONS_BOT
from runferry.model.data.submission import DRAIN_NOTICE
from runferry.model.protocol.payload import TASK
from runferry.model.protocol.reply import DUPLICATE, Reply, decode_reply, join_pages, page_name

FINAL = ("success", "failure", "error")
LONGEST_ABSENCE = 600  # seconds for which a check that was there may answer 404
UNANSWERED_SECONDS = 20  # after which a notice is first looked for; each further look waits twice as long


class RefusedError(InputError):
    """The daemon will not run the request."""


class WithdrawnError(RunferryError):
    """Someone withdrew the request before it was accepted, so it has no check and no verdict."""

    exit_code = 1


class RequestWatch:
    """Reads one request's statuses and summary check, and keeps what they last said."""

    def __init__(self, api: CallerApi, posted: Posted) -> None:
        self._api = api
        self._posted = posted
        self._strangers: set[int] = set()  # statuses that proved not to be the App's
        self.check: Json | None = None  # the summary check, once the request is accepted
        self.reply: Reply | None = None
        self.final: Json | None = None  # the App's last word among the statuses
        self.held: str | None = None  # why it is not accepted yet; no check proves who wrote that
        self._missing_since = math.inf
        self._dropped = False  # withdrawn, or refused by an App that proved itself with a check
        self.read_at = -math.inf
        self.changed_at = api.clock()
        self._notice_pause = UNANSWERED_SECONDS
        self._notice_due = api.clock() + UNANSWERED_SECONDS

    @property
    def completed(self) -> bool:
        return self.check is not None and self.check["status"] == "completed"

    @property
    def is_held_by_drain(self) -> bool:
        return (self.held or "").startswith(DRAIN_NOTICE)

    @property
    def settled(self) -> bool:
        """Whether the daemon is done with the request."""
        return self._dropped or self.completed or self.final is not None

    def verdict(self) -> Reply:
        """For a request that has ended. Success needs the word of both the check and its reply."""
        check, reply = self.check or {}, self.reply
        if self.completed and reply and reply.conclusion and reply.pages == 1:
            overruled = reply.conclusion == "success" and check["conclusion"] != "success"
            return reply.model_copy(update={"conclusion": "failure"}) if overruled else reply
        said = check["output"]["title"] if self.completed else (self.final or {}).get("description")
        raise UnavailableError(f"the daemon ended the request without a whole reply: {said}")

    async def read_statuses(self, until: float = math.inf) -> None:
        """Raises RefusedError or WithdrawnError if the request will never be accepted."""
        path = f"/deployments/{self._posted.deployment}/statuses"
        listed = await self._api.get(path, {"per_page": 100}, until) or []
        of_apps = sorted(filter(self._could_be_the_apps, listed), key=lambda status: status["id"])
        statuses = [status for status in of_apps if status["state"] != "queued"]
        if held := [status for status in of_apps if status["state"] == "queued"]:
            self.held = _quoted(held[-1])
        for status in statuses:
            if self.check is None and status["state"] != "error":
                await self._accept(status)
        if self.check is not None:
            ours = [status for status in statuses if _wrote(status, self.check) and status["state"] in FINAL]
            self.final = ours[0] if ours else None
        elif refusal := next((status for status in statuses if status["state"] == "error"), None):
            raise RefusedError(f"the request was refused: {await self._reason(refusal)}")
        elif not statuses and (withdrawals := [each for each in listed if each["state"] == "inactive"]):
            self._dropped = True
            who = (withdrawals[0]["creator"] or {}).get("login", "someone")
            raise WithdrawnError(f"the request was withdrawn by {who} before a daemon took it")
        elif not self.held and not statuses and self._api.clock() >= self._notice_due:
            self._notice_pause *= 2
            self._notice_due = self._api.clock() + self._notice_pause
            self.held = await self._find_notice(until)

    async def read_check(self) -> None:
        if self.check is None:
            return
        check, now = await self._get_check(self.check["id"]), self._api.clock()
        self._missing_since = math.inf if check else min(self._missing_since, now)
        if now - self._missing_since > LONGEST_ABSENCE:
            raise UnavailableError(f"GitHub no longer shows this token {self.check['html_url']}")
        self._take(check or self.check)

    async def read_pages(self) -> bool:
        """Whether the reply is whole now."""
        if self.check is None or self.reply is None or self.reply.pages == 1:
            return True
        texts = []
        for number in range(2, self.reply.pages + 1):
            app = self.check["app"]["id"]
            params = {"check_name": page_name(self.check["name"], number), "app_id": app, "filter": "all"}
            listed = await self._api.get(f"/commits/{self.check['head_sha']}/check-runs", params)
            pages = listed["check_runs"] if listed else []
            texts += [page["output"]["text"] or "" for page in pages if page["app"]["id"] == app]
        self.reply = join_pages(self.reply, texts) or self.reply
        return self.reply.pages == 1

    async def _find_notice(self, until: float) -> str | None:
        """Under GitHub's limit on new content, the daemon tells only one of a repository's waiting requests."""
        params = {"environment": self._posted.submission.queue, "task": TASK}
        listed = await self._api.get("/deployments", params, until) or []
        created = {each["id"]: datetime.fromisoformat(each["created_at"]).timestamp() for each in listed}
        own = created.pop(self._posted.deployment, math.inf)
        for other in sorted(
            (each for each in created if own - created[each] <= NOTICE_SECONDS), reverse=True
        ):
            for status in await self._api.get(f"/deployments/{other}/statuses", None, until) or []:
                if status["description"] == CONTENT_NOTICE and self._could_be_the_apps(status):
                    return _quoted(status)
        return None

    def _could_be_the_apps(self, status: Json) -> bool:
        creator = status["creator"] or {}
        app = status.get("performed_via_github_app")
        is_an_app = creator.get("type") == "Bot" and creator["login"] != ACTIONS_BOT
        is_another = app and not self._api.caller.heeds(app)
        return is_an_app and not is_another and status["id"] not in self._strangers

    async def _accept(self, status: Json) -> None:
        check = await self._linked_check(status)
        if check is None:
            return
        if self._is_the_apps(status, check) and check["external_id"] == self._posted.submission.id:
            self._take(check)
        else:
            self._strangers.add(status["id"])

    async def _reason(self, refusal: Json) -> str:
        reason: str = refusal["description"] or "no reason was given"
        check = await self._linked_check(refusal)
        if check and self._is_the_apps(refusal, check):
            self._dropped = True
            return _unfenced(check["output"]["summary"] or reason)
        return f"{reason} (says {refusal['creator']['login']})"  # it may be a deployment bot

    def _is_the_apps(self, status: Json, check: Json) -> bool:
        return _wrote(status, check) and self._api.caller.heeds(check["app"])

    async def _linked_check(self, status: Json) -> Json | None:
        found = re.search(r"/runs/(\d+)(\?|$)", status.get("log_url") or "")
        return await self._get_check(int(found[1])) if found else None

    async def _get_check(self, number: int) -> Json | None:
        try:
            check: Json | None = await self._api.get(f"/check-runs/{number}")
        except RejectedError as error:
            if error.status != 403:
                raise
            raise InputError(
                f"{error}. The token must read checks. In a workflow: `permissions: {{checks: read}}`. "
                "A fine-grained personal token cannot: use `gh auth token`, or a classic token with `repo`"
            ) from error
        return check

    def _take(self, check: Json) -> None:
        self.read_at = self._api.clock()
        if check["name"].startswith(DUPLICATE):  # another status links to the check that counts
            self.check = self.reply = None
        elif check is not self.check:
            self.check, self.changed_at = check, self.read_at
            self.reply = decode_reply(check["output"]["text"]) or self.reply


def _quoted(status: Json) -> str:
    return f"{status['description']} (says {status['creator']['login']})"


def _wrote(status: Json, check: Json) -> bool:
    return bool(check["app"]) and status["creator"]["login"] == f"{check['app']['slug']}[bot]"


def _unfenced(markdown: str) -> str:
    block = re.search(r"^(`{3,})text\n(.*)\n\1$", markdown, re.DOTALL | re.MULTILINE)
    return block[2] if block else markdown
