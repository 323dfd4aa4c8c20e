"""Jobs that submit jobs. CHILDREN has SECONDS:EXIT for each, and they start with their parent."""

import asyncio
import math
from dataclasses import dataclass

from runferry.model.data.children import Child
from runferry.targets.batch import children
from runferry.targets.batch.endings import CANCELLED, by_exit_code


@dataclass
class ChildRun:
    parent: object
    seconds: float
    code: int
    cancelled_at: float = math.inf

    @property
    def mark(self):
        return self.parent.mark

    @property
    def ends_at(self):
        return min(self.parent.starts_at + self.seconds, self.cancelled_at)

    @property
    def spoils_pass(self):
        return self.ends_at > self.parent.ends_at and (self.code or self.ends_at == self.cancelled_at)

    def as_child(self, number, now):
        start = self.parent.starts_at
        facts = {
            "id": str(number),
            "name": f"child {self.parent.secret}",
            "submitted_at": start,
            "started_at": start,
        }
        if now < self.ends_at:
            return Child(state="RUNNING", **facts)
        outcome = CANCELLED if self.ends_at == self.cancelled_at else by_exit_code(self.code)
        return Child(state=outcome.state, ended_at=self.ends_at, outcome=outcome, **facts)


def submitted_by(run, now=math.inf):
    if not (run.has_started and run.starts_at <= now):
        return []
    if run.children is None:
        pairs = (each.split(":") for each in run.env.get("CHILDREN", "").split())
        run.children = [ChildRun(run, float(seconds), int(code)) for seconds, code in pairs]
    return run.children


def end_children(run, now):
    for child in submitted_by(run, now):
        child.cancelled_at = min(child.cancelled_at, now)


def observe(handle, run, script, now):
    """The product's own rules, as on Slurm."""
    listed = [child.as_child(number, now) for number, child in enumerate(submitted_by(run, now))]
    seen = children.with_children(handle, children.script_seen(handle) or script, listed, now)
    if children.must_end_children(handle, seen):
        end_children(run, now)
    return seen


def has_children(seed):
    return seed % 3 == 2


async def story(world, random):
    """On Slurm, one of the parents is a step of an allocation."""
    await asyncio.sleep(random.uniform(0, 5))
    families = ["1:1", "1:1 9:0", "9:3", "9:0 14:0", "9:3 600:0", "600:0"]
    jobs = {
        name: {"SECONDS": 3, "CHILDREN": random.choice(families), "EXIT": random.choice([0, 0, 0, 3])}
        | {"secrets": "TOKEN", "timeout_minutes": 1, **keys}
        for name, keys in (("driver", {}), ("step", {"allocation": "few"}))
    }
    world.struck["children"] += 1
    posted = await world.post(jobs, top={"allocations": {"few": {}}})
    if random.random() < 0.35:
        await asyncio.sleep(random.uniform(0, 12))
        await posted.withdraw()
