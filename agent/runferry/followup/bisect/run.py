"""Reruns a failed job on older images until the first bad one is known, and writes that into the issue."""

import asyncio

from runferry.errors import InputError
from runferry.followup.bisect.image_range import find_image_range
from runferry.followup.bisect.reruns import SourceCommits, child_submission, read_sources, run_child
from runferry.followup.bisect.search import Finding, ImageTrial, next_move, runs
from runferry.followup.bisect.text import Search, comment, headline
from runferry.followup.conditions import failed_jobs, series_of
from runferry.followup.context import Context, Ending
from runferry.followup.issue.tracker import IssueTracker
from runferry.followup.issue.update import passes_again
from runferry.followup.promotion import image_in, jobs_given
from runferry.model.common.images import Reference
from runferry.model.data.plan import Bisect
from runferry.model.data.state import Followup, Job, Request
from runferry.registry.client import open_registry
from runferry.results import wording


async def bisect(context: Context, request: Request, followup: Followup) -> Ending:
    settings = request.intent.settings.bisect
    assert settings
    given = {job.id for job in jobs_given(request, image_in(request.intent.settings, settings.image))}
    failed = [job for job in failed_jobs(request) if job.id in given]
    if not failed:
        return Ending("skipped", "No job that runs the image has failed")
    job = next(filter(_is_own_fault, failed), None)
    if job is None:
        return Ending("skipped", "The fault is the cluster's")
    policy = context.config.policy(request.origin)
    if not (policy and policy.bisect):
        raise InputError("bisect: the operator no longer grants it")
    # One at a time, so that the next night's failure can use this one's answer instead of GPUs.
    async with context.locks[f"bisect:{series_of(request)}"]:
        return await Bisection(context, request, followup, settings, job).run()


def _is_own_fault(job: Job) -> bool:
    return wording.is_red(job) and job.outcome is not None and job.outcome.cause == "job"


class Bisection:
    """One request's search for the first bad image. Its progress is in the memo, so it survives a restart."""

    def __init__(
        self, context: Context, request: Request, followup: Followup, settings: Bisect, job: Job
    ) -> None:
        self._context, self._request, self._followup = context, request, followup
        self._settings, self._job = settings, job
        self._failed = image_in(request.intent.settings, settings.image)

    async def run(self) -> Ending:
        stored = self._followup.memo.get("search")
        search = Search.model_validate(stored) if stored else await self._begin()
        if not stored and (earlier := await self._earlier_answer(search)):
            return earlier
        while not isinstance(move := self._next_move(search), Finding):
            if passes_again(self._context, self._request):
                return Ending("skipped", "A newer run has passed")
            self._store(search, f"Trying {search.name(move)} (run {runs(search.trials) + 1})")
            search = search.model_copy(update={"trials": (*search.trials, await self._try(search, move))})
        self._store(search, headline(search, move))
        sources, note = await self._sources(search, move)
        url = await self._tell_issue(comment(search, move, sources, [search.image_range.note, note]))
        ending = Ending("failed" if move.kind == "unknown" else "done", headline(search, move), url)
        if move.kind == "culprit" and move.confirmed:
            await self._remember(search, move, ending)
        return ending

    async def _begin(self) -> Search:
        promote = self._request.intent.settings.promote
        home = self._failed.beside(promote.repository if promote else None)
        async with open_registry(self._context.config, self._failed.host) as registry:
            image_range = await find_image_range(
                registry, home.at(self._settings.good), self._failed, self._settings.tags
            )
        return Search(job=self._job.spec.name, image_range=image_range)

    def _next_move(self, search: Search) -> int | Finding:
        count = len(search.image_range.images)
        move = next_move(count, search.trials, self._settings.max_runs)
        unordered = count == 2 and search.image_range.note
        if isinstance(move, Finding) and move.kind == "culprit" and unordered:
            return move.model_copy(update={"kind": "range"})
        return move

    def _store(self, search: Search, summary: str) -> None:
        self._followup.memo["search"] = search.model_dump(mode="json", by_alias=True)
        self._followup.summary = summary
        self._context.record.changed(self._request)

    async def _try(self, search: Search, number: int) -> ImageTrial:
        context, request, var = self._context, self._request, self._settings.image
        image = search.image_range.images[number]
        submission = child_submission(request, str(len(search.trials)), only=(self._job.spec.slug,))
        if await context.record.find(submission.id) is None:
            async with open_registry(context.config, self._failed.host) as registry:
                if await registry.resolve(Reference.parse(image.pinned)) is None:
                    return ImageTrial(image=number, result="missing", reason="The registry no longer has it")
            try:  # the policy judges an image by its tag
                overrides = {**request.intent.settings.vars, var: image.name}
                await asyncio.to_thread(
                    context.plan, submission, request.origin, overrides, [str(self._failed)]
                )
            except InputError as error:
                return ImageTrial(image=number, result="missing", reason=str(error))
        overrides = {**request.intent.settings.vars, var: image.pinned}
        child = await run_child(context, request, self._followup, submission, overrides, [image.pinned])
        if child.stop:
            raise InputError(f"A rerun was cancelled: {child.stop}")
        return _judge(child, self._job, number).model_copy(update={"request": child.id})

    async def _sources(self, search: Search, finding: Finding) -> tuple[list[SourceCommits], str]:
        folders = self._settings.sources
        if not folders or finding.kind not in ("culprit", "range"):
            return [], ""
        images = search.image_range.images[finding.good].pinned, search.image_range.images[finding.bad].pinned
        try:
            return await read_sources(
                self._context, self._request, self._followup, self._job, images, folders
            ), ""
        except InputError as error:
            return [], f"The source folders could not be read: {error}"

    async def _issue_number(self) -> int | None:
        issue = self._request.followups.get("issue")
        if issue is None:
            return None
        await self._context.until(lambda: issue.status != "pending")
        number = issue.memo.get("number")
        return number if isinstance(number, int) else None

    async def _tell_issue(self, text: str) -> str | None:
        number = await self._issue_number()
        if number is None:
            return None
        tracker = IssueTracker(self._context, self._request)
        return await tracker.comment_once(self._followup, number, f"bisect:{self._request.id}", text)

    @property
    def _answer_key(self) -> str:
        return f"culprit:{series_of(self._request)}"

    async def _question(self, search: Search) -> list[object]:
        return [search.job, search.image_range.images[0].pinned, await self._issue_number()]

    async def _remember(self, search: Search, finding: Finding, ending: Ending) -> None:
        if await self._issue_number():
            answer = {
                "question": await self._question(search),
                "culprit": search.image_range.images[finding.bad].pinned,
                "summary": ending.summary,
                "url": ending.url,
            }
            self._context.record.set_value(self._answer_key, answer)

    async def _earlier_answer(self, search: Search) -> Ending | None:
        """An earlier bisection's result, if the same job fails, the verified image is the same, and the issue
        is still open.
        """
        answer = self._context.record.get_value(self._answer_key)
        images = [image.pinned for image in search.image_range.images]
        if answer and answer["culprit"] in images and answer["question"] == await self._question(search):
            return Ending("skipped", f"{answer['summary']}, as an earlier bisection found", answer["url"])
        return None


def _judge(child: Request, failed: Job, number: int) -> ImageTrial:
    job = next((job for job in child.jobs if job.spec.slug == failed.spec.slug), None)
    if job is None or job.outcome is None:
        return ImageTrial(image=number, result="skipped", reason="The job did not run")
    if job.outcome.conclusion == "success":
        return ImageTrial(image=number, result="good")
    return ImageTrial(
        image=number, result="bad" if _is_own_fault(job) else "skipped", reason=job.outcome.reason
    )
