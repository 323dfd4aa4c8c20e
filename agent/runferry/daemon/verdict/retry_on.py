"""Matches a failed attempt against its job's `retry-on`."""

import asyncio
from collections.abc import Iterable, Sequence

from runferry.daemon.core.context import DaemonContext
from runferry.model.common.wording import quoted
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job
from runferry.model.rules import retries


async def matching_rule(context: DaemonContext, job: Job, outcome: Outcome) -> str | None:
    """What in `retry-on` asks for another attempt, in words. None if nothing does, or no retry is left."""
    rules = job.spec.retry_on
    if rules is None or not retries.may_retry_on(job, outcome):
        return None
    if outcome.exitcode in rules.exit_codes:
        return "retry-on lists that code"
    if not rules.patterns:
        return None
    log = context.spool.read_from(job, job.attempts[-1].log_start)
    found = await asyncio.to_thread(first_found, rules.patterns, log)
    return found and f"retry-on found {quoted(found)} in its log"


def first_found(patterns: Sequence[str], chunks: Iterable[bytes]) -> str | None:
    """Patterns are plain text, since a user's regular expression could hold up the whole daemon."""
    encoded = {pattern.encode(): pattern for pattern in patterns}
    overlap, text = max(map(len, encoded)), b""
    for chunk in chunks:
        text = text[-overlap:] + chunk
        if found := next((pattern for data, pattern in encoded.items() if data in text), None):
            return found
    return None
