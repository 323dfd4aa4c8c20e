"""How a job with a list of targets finds the one that is free. Pure decisions.

The job waits in the daemon while **candidates** queue for it, one on each target that it has overflowed to.
A candidate that gets its nodes runs nothing until it has the daemon's go-ahead. The first to get that far
becomes the job's attempt and gets the go-ahead, and the others are withdrawn.
"""

from collections.abc import Callable

from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job

MAX_MISSES = 3  # candidates on one target that may end without a go-ahead before the job stops trying there


def may_queue_on(job: Job, target: str, now: float, is_usable: Callable[[str], bool]) -> bool:
    """Whether the job should get a candidate there now: it has waited `overflow-minutes` for each
    earlier target of its list that could take it.
    """
    if job.choices[target].refusal or any(each.target == target for each in job.candidates):
        return False
    names = list(job.choices)
    before = [
        name for name in names[: names.index(target)] if is_usable(name) and not job.choices[name].refusal
    ]
    waited = max(0, now - (job.ready_at or now))  # the clock may have been set back
    return waited >= len(before) * job.spec.overflow_minutes * 60


def refused_everywhere(job: Job) -> Outcome | None:
    if not job.choices or not all(choice.refusal for choice in job.choices.values()):
        return None
    reasons = "; ".join(f"{name}: {choice.refusal}" for name, choice in job.choices.items())
    return Outcome(conclusion="failure", cause="job", reason=f"None of its targets could start it. {reasons}")


def describe_wait(job: Job) -> str:
    reasons = ((name, choice.refusal or choice.waiting_for) for name, choice in job.choices.items())
    return "; ".join(f"{name}: {reason}" for name, reason in reasons if reason)
