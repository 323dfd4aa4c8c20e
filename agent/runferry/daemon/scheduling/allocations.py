"""Requests each shared allocation when its first job is ready, and gives it back when none can use it.

The jobs that run in an allocation are its **steps**, as in Slurm. To the loops of a target, an allocation and
its steps are jobs like any other. The decisions are in model/rules/allocations.py.
"""

from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.model.data.state import Job, Request
from runferry.model.rules import allocations, locks
from runferry.targets.kinds import kind_of

SPACING_SECONDS = 0.02


async def run(context: DaemonContext) -> None:
    changes = context.record.follow()

    async def step() -> None:
        for request in changes.take_requests():
            if not request.outcome:
                for name, steps in allocations.steps_by_allocation(request).items():
                    _request_or_give_back(context, request, name, steps)
        await context.record.commit()

    await repeat(context, "allocations", step, changes.wake, spacing=SPACING_SECONDS)


def _request_or_give_back(context: DaemonContext, request: Request, name: str, steps: list[Job]) -> None:
    def waits_for_lock(job: Job) -> bool:
        return any(reason for _, reason in locks.hand_out([(request, job)], context.record.requests.values()))

    requested = allocations.requested(request, name)
    ready = [job for job in steps if allocations.is_ready(job)]
    if requested and (current := requested[-1]).phase != "done":
        if current.phase != "ending" and not allocations.is_needed(request, current, steps, waits_for_lock):
            transitions.stop_job(context, current, allocations.GIVEN_BACK)
        elif current.phase == "waiting" and current.waiting_for:
            for job in ready:
                transitions.explain_wait(context, job, f"Allocation {name}: {current.waiting_for}")
    elif outcome := allocations.outcome_without_retry(requested, steps):
        for job in ready:
            transitions.finish_job(context, job, outcome)
    elif ready and not request.stop and ready[0].target in context.targets:
        spec = allocations.spec_of(ready[0].spec, request.id, len(requested) + 1)
        config = context.targets[ready[0].target].config
        allocation = Job(request_id=request.id, spec=spec, demand=kind_of(config).inspect(config, spec))
        context.record.add_allocation(allocation)
        transitions.make_ready(context, allocation)
