"""Tells one target what to end and what to clean up, until the record shows that it has."""

import asyncio
import math

from runferry.daemon.looping import repeat, scan_spacing
from runferry.daemon.parts import Parts, TargetState, handle_of
from runferry.event_loop import loop_time
from runferry.targets.interface import Handle

AGAIN_SECONDS = 15


async def run_cancels(parts: Parts, target: TargetState) -> None:
    asked: dict[str, float] = {}  # by mark, in event loop time
    confirm_at = 0.0

    async def step() -> float | None:
        nonlocal asked, confirm_at
        now = loop_time()
        live = parts.jobs_on(target, "queued", "running")
        stopping = [handle_of(job) for job in live if job.stop]
        asked = {each.mark: asked[each.mark] for each in stopping if each.mark in asked}
        if due := [each for each in stopping if now - asked.get(each.mark, -math.inf) >= AGAIN_SECONDS]:
            await parts.record.commit()
            await target.backend.cancel(due)
            asked |= {each.mark: now for each in due}
            confirm_at = now
        if stopping and now >= confirm_at:
            target.poll_now.set()  # often at first, since most jobs end at once
            confirm_at = now + 0.3 + (now - max(asked.values())) / 3
        await asyncio.sleep(scan_spacing(len(live)))
        return max(0, confirm_at - now) if stopping else None

    await repeat(parts, f"cancel:{target.name}", step, parts.record.wake_on_change(), target.outage, 0.02)


async def run_releases(parts: Parts, target: TargetState) -> None:
    async def step() -> None:
        ended = [
            (job, attempt)
            for job in parts.record.jobs()
            for attempt in job.attempts
            if attempt.outcome and not attempt.released and job.target == target.name
            if job.phase != "ending" or attempt is not job.attempts[-1]  # its files are still being read
        ]
        if ended:
            await parts.record.commit()
            await target.backend.release(
                [Handle(job.request_id, job.spec, attempt) for job, attempt in ended]
            )
            for job, attempt in ended:
                attempt.released = True
                parts.record.save(job)
            await parts.record.commit()

    await repeat(parts, f"release:{target.name}", step, parts.record.wake_on_change(), target.outage, 0.5)
