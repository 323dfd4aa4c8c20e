"""Which followups a verdict calls for, and how runs of one run file relate to each other. Pure."""

import hashlib
import posixpath
import re
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from zoneinfo import ZoneInfo

from runferry.model.data.origin import MANUAL, Origin
from runferry.model.data.plan import Settings, When
from runferry.model.data.state import Job, Request
from runferry.model.rules.progress import has_failed, ran_nothing

Order = tuple[int, int, int]
"""Workflow run, attempt and deployment: a rerun of last week's run is older than last night's run."""


def order_of(request: Request) -> Order:
    origin, deployment = request.origin, request.intent.deployment
    return origin.run_id or 0, origin.run_attempt or 0, deployment.id if deployment else 0


def series_of(request: Request) -> str:
    """Names the runs of one run file on one branch."""
    submission, origin = request.intent.submission, request.origin
    parts = [origin.repository.id, submission.queue.lower(), posixpath.normpath(submission.file), origin.ref]
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]


def day(when: float, time_zone: str) -> str:
    zone = UTC if time_zone == "UTC" else ZoneInfo(time_zone)  # the default needs no tzdata
    return datetime.fromtimestamp(when, zone).date().isoformat()


def fill_date(template: str, when: float, time_zone: str) -> str:
    return re.sub(r"\$\{\{\s*date\s*\}\}", day(when, time_zone), template)


def failed_jobs(request: Request) -> list[Job]:
    return [job for job in request.jobs if has_failed(job)]


def is_cancelled(request: Request) -> bool:
    return request.stop is not None or bool(request.outcome and request.outcome.conclusion == "cancelled")


def is_official(request: Request) -> bool:
    """A workflow's whole request, for code that is merged."""
    return request.intent.deployment is not None and not _why_unofficial(request)


def speaks_for_default_branch(request: Request) -> bool:
    """Whether its results go into the history and the trends that other requests are compared with."""
    return is_official(request) and request.origin.branch == request.origin.repository.default_branch


def due_followups(request: Request) -> dict[str, When]:
    """The followups that the request's outcome calls for and that it does not have yet."""
    if request.outcome is None or is_cancelled(request):
        return {}
    settings = request.intent.settings
    asked = {
        "publish": settings.publish,
        "promote": settings.promote,
        "issue": settings.issue,
        "bisect": settings.bisect if failed_jobs(request) else None,
    }
    return {
        name: followup.when for name, followup in asked.items() if followup and name not in request.followups
    }


def why_skipped(request: Request, name: str, when: When) -> str | None:
    origin = request.origin
    if ran_nothing(request):
        return "No job ran"
    if name in ("promote", "issue", "badge") and (reason := _why_unofficial(request)):
        return reason
    if name in ("issue", "badge") and origin.branch is None:
        return f"Only runs on a branch keep {'an issue' if name == 'issue' else 'a badge'}"
    if name == "publish" and not _may_publish(when, origin):
        return "Only for the default branch and tags, unless its `when` names this branch or event"
    publish = request.intent.settings.publish
    needs_success = name == "promote" or (name == "publish" and publish and publish.only_on_success)
    if needs_success and request.outcome and request.outcome.conclusion != "success":
        return "The run did not succeed"
    return why_unmet(when, origin, request.intent.settings)


def why_unmet(when: When, origin: Origin, settings: Settings) -> str | None:
    if when.events and origin.event not in when.events:
        return f"Not for the event {origin.event}"
    branch = None if origin.is_proposal else origin.branch
    if when.branches and not (branch and any(fnmatchcase(branch, glob) for glob in when.branches)):
        return f"Only for the branch {' or '.join(when.branches)}"
    if when.var and settings.vars.get(when.var, "").strip().lower() != "true":
        return f"{when.var} is not true"
    return None


def _why_unofficial(request: Request) -> str | None:
    if request.origin.event == MANUAL:
        return "Not for a person's request"
    if not request.origin.trusted:
        return "Not for an untrusted request"
    if request.intent.submission.only:
        return "Not for a request with --only"
    return "Not for a change that is not merged yet" if request.origin.is_proposal else None


def _may_publish(when: When, origin: Origin) -> bool:
    """Other runs would overwrite what the default branch published, so `when` must name them."""
    if not origin.runs_its_ref:
        return origin.event in when.events
    is_default = origin.branch == origin.repository.default_branch
    return is_default or origin.ref.startswith("refs/tags/") or bool(when.branches)
