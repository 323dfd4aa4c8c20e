"""A storm's pull request from a fork: comments that approve it, comments that only seem to, and pushes."""

import asyncio

from tests.support.forks import approval, open_fork_pull, post_approval

NOTHING = "nothing"
FOR_EVER = 1e6


async def story(world, random):
    """A job's APPROVED says which commit it may run, for the judge to compare."""
    pull = open_fork_pull(world.github)
    pushes = random.randint(1, 2)
    for push in range(pushes):
        await asyncio.sleep(random.uniform(0, 8))
        flaw = random.choice([None, None, None, "stranger", "edited", "stale"])
        by = {"by": "stranger", "role": None} if flaw == "stranger" else {}
        ci_job, approved = approval(world.github, pull, **by), NOTHING if flaw else pull.head_sha
        if flaw == "edited":
            ci_job.run.comment.edited_at = world.now() + 1
        if flaw == "stale":
            pull.push({"stale": str(push)})
        is_overtaken = not flaw and random.random() < 0.5  # then only the push can end its job
        job = {
            "APPROVED": approved,
            "SECONDS": FOR_EVER if is_overtaken else 3,
            "LINES": 0 if is_overtaken else 2,
        }
        posted = await post_approval(world, ci_job, {"test": job})
        await asyncio.sleep(random.choice([0.5, 6, 12]))
        if is_overtaken or push < pushes - 1:
            posted.was_cancelled = True
            pull.push({"a": f"push {push}"})
