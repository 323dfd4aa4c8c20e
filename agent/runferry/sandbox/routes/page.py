"""The page that shows checks as GitHub would. It redraws itself from here every second."""

from functools import cache
from html import escape
from importlib.resources import files
from string import Template

import nh3
from markdown_it import MarkdownIt

from runferry.sandbox.http.routing import SITE, Call
from runferry.sandbox.http.wire import HttpResponse, Json, not_found
from runferry.sandbox.records import StoredCheck

POLICY = "default-src 'self'; style-src-attr 'unsafe-inline'; img-src data:; form-action 'none'"
ASSETS = {"page.css": "text/css", "page.js": "text/javascript"}
LOOPBACK_NAMES = ("127.0.0.1", "localhost")
OUTCOMES = {
    "success": "succeeded",
    "failure": "failed",
    "timed_out": "timed out",
    "action_required": "needs action",
    "in_progress": "in progress",
}
NO_CHECKS = '<p class="empty">No checks yet. They appear here as soon as a request is accepted.</p>'
_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_CELL = {"style"}
_ATTRIBUTES = {"a": {"href", "title"}, "img": {"alt"}, "details": {"open"}, "th": _CELL, "td": _CELL}


@SITE.add("GET /")
@SITE.add("GET /{owner}/{name}/runs/{check_id}")
def show_page(call: Call) -> HttpResponse:
    # The page of a public repository asks for no key, so a site that points its own name at loopback must not get it.
    host = call.request.headers.get("host", "localhost")
    if host.partition(":")[0] not in LOOPBACK_NAMES and not call.world.url.endswith(f"//{host}"):
        raise not_found()
    check = call.lookup(call.world.checks_by_id, "check_id") if call.params else _first_of_latest(call)
    repo = call.world.repositories[check.repository_id] if check else call.world.repo
    # Every user of the host can reach loopback. A cookie's name has the port, since cookies ignore it.
    cookie = f"sandbox-{call.world.url.rpartition(':')[2]}={call.world.page_key}"
    has_key = call.query.get("key") == call.world.page_key or cookie in call.request.headers.get("cookie", "")
    if repo.private and not has_key:
        raise not_found()
    siblings = repo.checks_by_commit[check.head_sha] if check else []
    latest = {(sibling.app.id, sibling.name): sibling for sibling in siblings}
    page = Template(_asset("page.html")).substitute(
        repository=escape(repo.full_name),
        commit=(check.head_sha if check else repo.sha)[:7],
        count=len(latest),
        links="".join(_link(repo.full_name, item, item is check) for item in latest.values()),
        check=_details(check) if check else NO_CHECKS,
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": POLICY}
    if has_key:
        headers |= {
            "set-cookie": f"{cookie}; HttpOnly; SameSite=Lax; Path=/",
            "referrer-policy": "no-referrer",
        }
    return HttpResponse(200, headers, page.encode())


@SITE.add("GET /_page/{name}")
def get_asset(call: Call) -> HttpResponse:
    name = call.params["name"]
    if name not in ASSETS:
        raise not_found()
    return HttpResponse(200, {"content-type": f"{ASSETS[name]}; charset=utf-8"}, _asset(name).encode())


@cache
def _asset(name: str) -> str:
    return (files("runferry.sandbox") / "page" / name).read_text(encoding="utf-8")


def _first_of_latest(call: Call) -> StoredCheck | None:
    """The newest check with the name of its commit's first, which for runferry is the summary."""
    checks = call.world.checks()
    if not checks:
        return None
    siblings = call.world.repositories[checks[-1].repository_id].checks_by_commit[checks[-1].head_sha]
    return next(check for check in reversed(siblings) if check.name == siblings[0].name)


def _icon(state: str) -> str:
    return f'<span class="icon {state}" role="img" aria-label="{OUTCOMES.get(state, state)}"></span>'


def _link(repository: str, check: StoredCheck, current: bool) -> str:
    marker = ' aria-current="page"' if current else ""
    icon = _icon(check.conclusion or check.status)
    return f'<a href="/{escape(repository)}/runs/{check.id}"{marker}>{icon}{escape(check.name)}</a>'


def _details(check: StoredCheck) -> str:
    state = check.conclusion or check.status
    outcome = OUTCOMES.get(state, state)
    if check.completed_at and check.started_at:
        minutes, seconds = divmod(max(0, round(check.completed_at - check.started_at)), 60)
        outcome += f" in {minutes}m {seconds}s" if minutes else f" in {seconds}s"
    parts = [
        f"<header>{_icon(state)}<div><h1>{escape(check.name)}</h1>",
        f'<p class="muted">{outcome} · written by {escape(check.app.slug)}</p></div></header>',
        f'<h2 class="title">{escape(check.title or "")}</h2>',
        f'<div class="markdown">{render(check.summary or "")}</div>',
    ]
    if check.annotations:
        parts += ['<h2 class="section">Annotations</h2>', *map(_annotation, check.annotations)]
    if text := render(check.text or "").strip():
        parts += ['<h2 class="section">Details</h2>', f'<div class="markdown">{text}</div>']
    return "".join(parts)


def _annotation(annotation: Json) -> str:
    level = annotation["annotation_level"]
    return (
        f'<div class="annotation"><p class="place">{_icon(level)}'
        f"Check {level} on line {annotation['start_line']} in <code>{escape(annotation['path'])}</code></p>"
        f"<strong>{escape(annotation['title'] or '')}</strong>"
        f"<pre>{escape(annotation['message'])}</pre></div>"
    )


def render(text: str) -> str:
    return nh3.clean(_MARKDOWN.render(text), attributes=_ATTRIBUTES, filter_style_properties={"text-align"})
