"""What its children mean for an attempt. Pure.

It has not ended until they have. One that outlives the script must succeed, but one that ended earlier was the
script's own business. Once the attempt can no longer pass, the rest must be ended.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from runferry.model.common.wording import quoted
from runferry.model.data.children import Child, ScriptEnd
from runferry.model.data.outcome import Outcome
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES
from runferry.targets.batch.endings import CANCELLED, timed_out
from runferry.targets.interface import Handle, Observation

MAX_KEPT = 5000  # of one attempt's children; those that ended first are dropped


def script_seen(handle: Handle) -> Observation | None:
    """The script's end, if that is on record. The scheduler is then no longer asked, since it may forget."""
    if (end := handle.attempt.script_end) is None:
        return None
    started_at = handle.attempt.started_at
    return Observation("ended", end.outcome.state, "", started_at, end.at, end.outcome, nodes=end.nodes)


def with_children(handle: Handle, script: Observation, children: Sequence[Child], now: float) -> Observation:
    """`children` must have been listed after `script` was observed, or at the same moment."""
    if not children:
        return script
    kept = sorted(children, key=lambda child: child.ended_at or now)[-MAX_KEPT:]
    seen = replace(script, children=sorted(kept, key=_submit_order))
    if script.phase != "ended" or script.outcome is None:
        return seen
    end = ScriptEnd(at=script.ended_at or now, outcome=script.outcome, nodes=tuple(script.nodes))
    if end.outcome.conclusion == "success" and (fault := _fault(handle, script, children, end.at, now)):
        end = ScriptEnd(at=end.at, outcome=fault)  # without its nodes, which are not to blame
    if live := sum(child.ended_at is None for child in children):
        doing = "Waiting for" if end.outcome.conclusion == "success" else "Ending"
        why = f"{doing} {live:,} job{'s' * (live > 1)} that it submitted"
        return replace(seen, phase="running", waiting_for=why, outcome=None, ended_at=None, script_end=end)
    ended_at = max(end.at, *(child.ended_at or 0 for child in children))
    return replace(seen, ended_at=ended_at, outcome=end.outcome, nodes=end.nodes, script_end=end)


def must_end_children(handle: Handle, seen: Observation) -> bool:
    memo = seen.memo or handle.attempt.memo
    if seen.phase == "queued" and memo.get("requeues"):  # its next run submits them again
        return not memo.get("array")  # in an array they may be another task's
    return seen.script_end is not None and seen.script_end.outcome.conclusion != "success"


def _submit_order(child: Child) -> tuple[float, list[int], str]:
    """Times are whole seconds. Within one, ids count as numbers, so that 999 comes before 1000."""
    return child.submitted_at, [int(number) for number in re.findall("[0-9]+", child.id)], child.id


def _fault(
    handle: Handle, script: Observation, children: Sequence[Child], ended_at: float, now: float
) -> Outcome | None:
    outliving = [child for child in children if _outlives(child, ended_at)]
    failed = [
        (child, child.outcome)
        for child in outliving
        if child.outcome and child.outcome.conclusion != "success"
    ]
    if failed:
        child, outcome = min(failed, key=lambda pair: pair[0].ended_at or now)
        return (
            CANCELLED if handle.stopping and outcome.conclusion == "cancelled" else _blaming(child, outcome)
        )
    if all(child.ended_at for child in outliving):
        return None
    # A short --time in a script is for its own nodes, and says nothing of how long its children may take.
    own_minutes = cast(float, handle.attempt.memo.get("minutes") or 0)
    minutes = handle.spec.timeout_minutes or max(own_minutes, DEFAULT_TIMEOUT_MINUTES)
    if now > (script.started_at or ended_at) + minutes * 60:
        limit = timed_out(minutes)
        return limit.model_copy(
            update={"reason": f"{limit.reason}, while it waited for jobs that it submitted"}
        )
    return CANCELLED if handle.stopping else None


def _outlives(child: Child, script_ended_at: float) -> bool:
    """Times are whole seconds, and the script's end is noted a moment after its last command.

    So a child that was submitted in that moment may have failed before it, and yet nothing can have waited for it.
    """
    if child.ended_at is None or child.ended_at > script_ended_at:
        return True
    was_cancelled = child.outcome is not None and child.outcome.conclusion == "cancelled"
    return child.is_batch and child.submitted_at >= script_ended_at - 1 and not was_cancelled


def _blaming(child: Child, outcome: Outcome) -> Outcome:
    name = f"{quoted(child.name)} ({child.id})" if child.name else child.id
    reason = f"The job {name} that it submitted did not succeed: {outcome.reason}"
    return outcome.model_copy(
        update={"conclusion": "failure", "cause": outcome.cause or "job", "reason": reason}
    )
