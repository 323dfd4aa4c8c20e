"""Issues and comments. The list of issues includes pull requests, as GitHub's does."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from runferry.sandbox.http.auth import authorize
from runferry.sandbox.http.routing import API, Body, Call
from runferry.sandbox.http.shapes import identity, links, repo_page, repo_url, show_account
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, reply, timestamp
from runferry.sandbox.records import Comment, Issue

TITLE_CHARACTERS, BODY_CHARACTERS, LABEL_CHARACTERS = 256, 65_536, 50


class IssueChange(Body):
    """The body of a call that updates an issue."""

    title: str | None = Field(None, min_length=1, max_length=TITLE_CHARACTERS)
    body: str | None = Field(None, max_length=BODY_CHARACTERS)
    labels: list[str] | None = None
    state: Literal["open", "closed"] | None = None
    state_reason: Literal["completed", "not_planned", "duplicate", "reopened"] | None = None


class NewIssue(IssueChange):
    """The body of a call that creates an issue."""

    title: str = Field(min_length=1, max_length=TITLE_CHARACTERS)


class NewComment(Body):
    """The body of a call that adds a comment."""

    body: str = Field(min_length=1, max_length=BODY_CHARACTERS)


@API.add("GET {repo}/issues", "issues:read")
def list_issues(call: Call) -> HttpResponse:
    found = [issue for issue in call.listed(list(call.repo.issues.values())) if _matches(issue, call.query)]
    if call.query.get("sort") == "updated":
        found.sort(key=lambda issue: issue.updated_at)
    return call.page(found if call.query.get("direction") == "asc" else found[::-1], lambda i: _show(call, i))


@API.add("POST {repo}/issues", "issues:write", writes="content")
def create_issue(call: Call) -> HttpResponse:
    if not call.repo.has_issues:
        raise ApiError(410, "Issues has been disabled in this repository.")
    new = call.body(NewIssue)
    labels = _labels(new.labels or [])
    issue = call.world.open_issue(call.repo, new.title, call.caller.account)
    issue.body, issue.labels = new.body, labels
    return reply(_show(call, issue), 201)


@API.add("GET {repo}/issues/{number}", "issues:read")
def get_issue(call: Call) -> HttpResponse:
    return reply(_show(call, call.lookup(call.repo.issues, "number")))


@API.add("PATCH {repo}/issues/{number}", "issues:write", writes="update")
def update_issue(call: Call) -> HttpResponse:
    issue, change = call.lookup(call.repo.issues, "number"), call.body(IssueChange)
    if change.labels is not None:
        issue.labels = _labels(change.labels)
    if "body" in change.model_fields_set:
        issue.body = change.body
    issue.title = change.title or issue.title
    issue.updated_at = call.world.now()
    if change.state and change.state != issue.state:
        closing = change.state == "closed"
        issue.state_reason = change.state_reason or ("completed" if closing else "reopened")
        issue.closed_at = issue.updated_at if closing else None
        issue.state = change.state
    return reply(_show(call, issue))


@API.add("GET {repo}/issues/{number}/comments", "issues:read")
def list_comments(call: Call) -> HttpResponse:
    issue, since = call.lookup(call.repo.issues, "number"), _since(call.query)
    comments = [comment for comment in call.listed(issue.comments) if comment.created_at >= since]
    return call.page(comments, lambda comment: _show_comment(call, issue, comment))


@API.add("POST {repo}/issues/{number}/comments", "issues:write", writes="content")
def create_comment(call: Call) -> HttpResponse:
    issue, new = call.lookup(call.repo.issues, "number"), call.body(NewComment)
    comment = Comment(call.world.next_id(), call.caller.account, call.world.now(), new.body)
    issue.comments.append(comment)
    issue.updated_at = comment.created_at
    return reply(_show_comment(call, issue, comment), 201)


@API.add("GET {repo}/issues/comments/{comment_id}", "metadata:read")
def get_comment(call: Call) -> HttpResponse:
    """A comment on a pull request can be read with the permission for pull requests alone."""
    comments = {each.id: (issue, each) for issue in call.repo.issues.values() for each in issue.comments}
    issue, comment = call.lookup(comments, "comment_id")
    authorize(
        call.caller, call.repo, "pull_requests" if issue.number in call.repo.pulls else "issues", "read"
    )
    return reply(_show_comment(call, issue, comment))


def _matches(issue: Issue, query: dict[str, str]) -> bool:
    wanted = {name.strip().lower() for name in query.get("labels", "").split(",") if name}
    return (
        query.get("state", "open") in ("all", issue.state)
        and query.get("creator") in (None, issue.creator.login)
        and wanted <= {name.lower() for name in issue.labels}
        and issue.updated_at >= _since(query)
    )


def _since(query: dict[str, str]) -> float:
    try:
        return datetime.fromisoformat(query["since"]).timestamp() if "since" in query else 0
    except ValueError:
        raise ApiError(422, "The since parameter needs to be in ISO 8601 format.") from None


def _labels(names: list[str]) -> list[str]:
    if not all(0 < len(name) <= LABEL_CHARACTERS for name in names):
        raise ApiError(422, "Validation Failed: a label's name is invalid")
    return names


def _show(call: Call, issue: Issue) -> Json:
    repository = repo_url(call.world, call.repo)
    url = f"{repository}/issues/{issue.number}"
    shown = {
        **identity("I", issue.id),
        **{name: getattr(issue, name) for name in ("number", "title", "body", "state", "state_reason")},
        **{name: timestamp(getattr(issue, name)) for name in ("created_at", "updated_at", "closed_at")},
        "user": show_account(call.world, issue.creator),
        "labels": [{"name": name} for name in issue.labels],
        "comments": len(issue.comments),
        "assignee": None,
        "milestone": None,
        "locked": False,
        "url": url,
        "repository_url": repository,
        "html_url": f"{repo_page(call.world, call.repo)}/issues/{issue.number}",
        **links(url, "labels comments events"),
    }
    if issue.number in call.repo.pulls:
        pull_url = f"{repository}/pulls/{issue.number}"
        shown["pull_request"] = {"url": pull_url, **links(pull_url, "html diff patch")}
    return shown


def _show_comment(call: Call, issue: Issue, comment: Comment) -> Json:
    repository = repo_url(call.world, call.repo)
    return {
        **identity("IC", comment.id),
        "body": comment.body,
        "user": show_account(call.world, comment.creator),
        "created_at": timestamp(comment.created_at),
        "updated_at": timestamp(comment.edited_at or comment.created_at),
        "url": f"{repository}/issues/comments/{comment.id}",
        "issue_url": f"{repository}/issues/{issue.number}",
        "html_url": f"{repo_page(call.world, call.repo)}/issues/{issue.number}#issuecomment-{comment.id}",
    }
