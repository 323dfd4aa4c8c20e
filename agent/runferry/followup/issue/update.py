"""Keeps one open issue for a run file and branch while its runs fail."""

import asyncio

from runferry.followup.conditions import failed_jobs, series_of
from runferry.followup.context import Context, Ending
from runferry.followup.issue.streak import Streak
from runferry.followup.issue.text import EXPLAINED_JOBS, failure_body, node_errors, passing_comment
from runferry.followup.issue.tracker import IssueTracker, OpenIssue
from runferry.model.data.state import Followup, Request
from runferry.results import markdown
from runferry.store.spool import Spool

TITLE_BYTES = 256


async def keep_issue(context: Context, request: Request, followup: Followup) -> Ending:
    if not ((policy := context.config.policy(request.origin)) and policy.issues):
        return Ending("skipped", "The operator no longer grants issues")
    passed = bool(followup.memo["passed"])
    tracker, key = IssueTracker(context, request), _streak_key(request)
    async with tracker.lock:
        stored = context.record.get_value(key)
        streak = Streak.model_validate(stored or {})
        if streak.request != request.id and streak.outranks(request):
            return Ending("skipped", "A newer run decides")
        issue = await tracker.find()
        if streak.request != request.id:
            if issue and not stored:  # the state folder is newer than the issue
                streak = Streak(failures=1, since=issue.created_at[:10])
            streak = streak.after(request, passed, context.config.time_zone)
            context.record.set_value(key, streak.model_dump(mode="json"))
            await context.record.commit()
        if passed and streak.failures:
            return Ending("skipped", "The run file has not passed under all of its names")
        if passed:
            return await _close(tracker, request, followup, issue)
        body = await asyncio.to_thread(_body, context.spool, request, streak)
        return await _report(tracker, request, followup, issue, body)


def passes_again(context: Context, request: Request) -> bool:
    """Whether a newer run of this request's file and branch has passed."""
    streak = Streak.model_validate(context.record.get_value(_streak_key(request)) or {})
    return not streak.failures and streak.outranks(request)


def _streak_key(request: Request) -> str:
    return f"streak:{series_of(request)}"


def _body(spool: Spool, request: Request, streak: Streak) -> str:
    errors = {job.id: node_errors(spool, job) for job in failed_jobs(request)[:EXPLAINED_JOBS]}
    return failure_body(request, streak, errors)


async def _report(
    tracker: IssueTracker, request: Request, followup: Followup, issue: OpenIssue | None, body: str
) -> Ending:
    settings = request.intent.settings.issue
    assert settings
    if issue:
        await tracker.rewrite(issue.number, body)
    verb = "Updated" if issue else "Opened"
    issue = issue or await tracker.create(
        markdown.one_line(settings.title, TITLE_BYTES), body, settings.label
    )
    followup.memo["number"] = issue.number
    return Ending("done", f"{verb} issue {issue.number}", issue.html_url)


async def _close(
    tracker: IssueTracker, request: Request, followup: Followup, issue: OpenIssue | None
) -> Ending:
    if issue is None:
        return Ending("skipped", "No issue is open")
    await tracker.comment_once(followup, issue.number, f"passed:{request.id}", passing_comment(request))
    await tracker.close(issue.number)
    return Ending("done", f"Closed issue {issue.number}", issue.html_url)
