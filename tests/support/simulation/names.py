"""A storm's pull request, whose head gets requests of several events and workflows under one name."""

import asyncio

NAME, BRANCH = "runferry: gate", "topic"
GREEN = ("success", "neutral", "skipped")


def has_names(seed):
    return seed % 3 == 0


async def story(world, random):
    """The runs are started first and post in any order, so that an older one can arrive after a newer."""
    github = world.github
    pull = github.open_pull(changes={"topic": "1"}, branch=BRANCH)
    starts = (
        {"pull": pull},
        {"pull": pull},
        {"pull": pull, "workflow": ".github/workflows/docs.yml"},
        {"ref": BRANCH},
        {"ref": BRANCH, "event": "workflow_dispatch"},
    )

    async def post(ci_job):
        job = {"SECONDS": random.choice([0.2, 3, 8]), "EXIT": random.choice([0, 0, 3])}
        return await world.post({"test": job}, ci_job, top={"name": "gate"})

    async def run(ci_job):
        await asyncio.sleep(random.uniform(0, 20))
        posted = await post(ci_job)
        if random.random() < 0.3:
            await asyncio.sleep(random.choice([2, 15]))
            posted.was_cancelled = not posted.has_ended
            await post(ci_job.run.rerun())

    await asyncio.gather(*(run(github.start_job(**random.choice(starts))) for _ in range(4)))


class RequiredCheck:
    """Judges the check that branch protection heeds, after each write and at the end."""

    def __init__(self, world):
        self._world = world
        self._named = set()  # the requests whose check has ever had the name
        self._hidden = []
        world.github.check_listeners.append(self._see)

    def _see(self, check):
        if check.name.startswith(NAME):
            self._named |= {check.external_id} if check.name == NAME else set()
            if self._is_green():
                red = [
                    each
                    for each in self._deciding(self._named)
                    if each.run_file["jobs"]["test"]["env"]["EXIT"]
                ]
                self._hidden += [each.id for each in red]

    def _is_green(self):
        checks = self._world.github.checks(name=NAME)
        return bool(checks) and checks[-1].conclusion in GREEN

    def _deciding(self, ids):
        """The latest attempt of each workflow's newest pull request run."""
        own = [
            each for each in self._world.posted if each.id in ids and each.ci_job.run.event == "pull_request"
        ]
        own.sort(key=lambda each: (each.ci_job.run.id, each.ci_job.attempt))
        return list({each.ci_job.run.workflow: each for each in own}.values())

    def flaws(self, requests):
        deciding = self._deciding({each.id for each in requests.values() if each.intent.check_name == NAME})
        red = [each.id for each in deciding if each.jobs["test"].conclusion != "success"]
        self._world.struck["shared-name"] += len(deciding) > 1
        if self._hidden or (red and self._is_green()):
            yield "no false green", f"{NAME} was green over {self._hidden or red}"
        if deciding and not (red or self._is_green() or any(each.was_cancelled for each in deciding)):
            yield "a verdict always arrives", f"{NAME} is wrongly red"
