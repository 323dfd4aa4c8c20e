"""A storm's repository whose jobs have `reuse`, and which is tested again after each of a few changes."""

import asyncio

FOLDERS = {"build": ("src/",), "test": ("src/", "tests/")}  # what each job rests on, upstream included


def has_reuse(seed):
    return seed % 4 == 3


async def story(world, random):
    repo = world.github.add_repository("sandbox/reusing")
    repo.commit({"src/a": "0", "tests/a": "0"})
    quick = {"SECONDS": 0.2, "LINES": 2, "secrets": "TOKEN"}
    jobs = {
        "build": quick | {"reuse": {"paths": "src/**"}, "TESTS": "pass", "tests": "*.xml"},
        "test": quick | {"reuse": {"paths": "tests"}, "needs": "build"},
    }
    changes = ["docs/a", random.choice(["src/a", "tests/a"])]
    random.shuffle(changes)
    posted = await world.post(jobs, world.github.start_job(repo))
    for path in changes:
        for _ in range(random.choice([4, 40, 40])):  # after the short wait, the earlier request still runs
            if not posted.has_ended:
                await asyncio.sleep(1)
        repo.commit({path: "1"})
        posted = await world.post(jobs, world.github.start_job(repo))


def files_of(posted, key):
    """The files that the job of this key rests on, as the sandbox has them."""
    run = posted.ci_job.run
    files = run.repo.commits[run.sha].files
    return {path: file.content for path, file in files.items() if path.startswith(FOLDERS[key])}
