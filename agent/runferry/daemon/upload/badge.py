"""Writes a run's badge to an address that stays the same from run to run."""

import asyncio
import json
import re

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.upload.objects import JSON
from runferry.followup.conditions import is_cancelled, order_of, why_skipped
from runferry.model.data.outcome import TestCounts
from runferry.model.data.plan import Badge
from runferry.model.data.state import Followup, Job, Request
from runferry.results import result_files
from runferry.store.storage import Storage


def badge_key(request: Request) -> str:
    origin = request.origin
    name = re.sub(r"[^\w.-]+", "-", request.intent.settings.name).strip("-")[:100]
    return f"badges/{origin.repository.name}/{origin.branch}/{name}.json"


async def publish_badge(
    context: DaemonContext, storage: Storage, request: Request, lock: asyncio.Lock
) -> None:
    """Write the request's badge, or note why not. All requests share `lock`, so no older badge is written last."""
    badge, outcome = request.intent.settings.badge, request.outcome
    if badge is None or outcome is None or "badge" in request.followups:
        return
    if reason := _why_not(context, request, badge):
        request.followups["badge"] = Followup(status="skipped", summary=reason)
    else:
        key = badge_key(request)
        context.record.set_value(key, order_of(request))
        shield = result_files.badge(
            badge.label, outcome.conclusion, result_files.combined_counts(map(_result, request.jobs))
        )
        async with lock:
            await storage.put(key, json.dumps(shield).encode(), JSON)
        request.followups["badge"] = Followup(status="done", summary=f"Wrote {key}", url=storage.address(key))
        context.log(request).info("badge.written", key=key)
    context.record.changed(request)


def _why_not(context: DaemonContext, request: Request, badge: Badge) -> str | None:
    if is_cancelled(request):
        return "The run was cancelled"
    if not ((policy := context.config.policy(request.origin)) and policy.badges):
        return "The operator no longer grants badges"
    if tuple(context.record.get_value(badge_key(request)) or ()) > order_of(request):
        return "A newer run has set the badge"
    return why_skipped(request, "badge", badge.when)


def _result(job: Job) -> tuple[str | None, TestCounts | None]:
    tests = job.findings.tests
    return job.outcome.conclusion if job.outcome else None, tests.counts if tests else None
