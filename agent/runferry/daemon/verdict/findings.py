"""Reads what an ended attempt left behind, and says whether it allows a success."""

import asyncio
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.verdict.files import (
    MAX_BYTES,
    MAX_FILES,
    Fetcher,
    FetchResult,
    names_a_workspace,
    pack_artifacts,
)
from runferry.daemon.verdict.hangs import read_hang
from runferry.errors import UnavailableError
from runferry.followup.trend import earlier_values, remember_values
from runferry.model.common.globs import Globs, in_buckets
from runferry.model.common.wording import quoted
from runferry.model.data.outcome import Findings, TestReport
from runferry.model.data.plan import MetricsSpec, TestsSpec
from runferry.model.data.state import Job, Request
from runferry.model.data.step_files import MAX_SUMMARY_BYTES, StepFiles
from runferry.model.rules import progress
from runferry.results import wording
from runferry.results.failure import Failure, find_failure
from runferry.results.metrics import Judgement, judge_metrics
from runferry.results.reports.places import RepositoryFiles, sources_in
from runferry.results.reports.reading import ReportFile, read_reports
from runferry.targets.interface import Handle, Traces
from runferry.targets.launching import failure_notes
from runferry.trust.masking import Masker

S3_PATIENCE_SECONDS = 120  # for reports in a bucket that gives no answer; then the job fails
EXTRAS_PATIENCE_SECONDS = 600  # for other files on a target that gives none; then they are left there
MAX_NOTES = 30
QUICK_COPY_FILES, QUICK_COPY_BYTES = 100, 1 << 20  # so few artifacts are always fetched before the verdict
_REPORT_SUFFIXES = (".xml", ".jsonl")


async def gather_findings(context: DaemonContext, request: Request, job: Job, handle: Handle) -> Findings:
    """Starts from scratch on every call. Raises UnavailableError to be called again.

    It leaves the folders `artifacts` and `publish` in the job's folder, for the loops that send them on.
    """
    masker = await context.maskers.of(job)
    reader = _FindingsReader(context, job, handle, masker)
    spec, publish = job.spec, request.intent.settings.publish
    step_files = await reader.step_files()
    tests = await reader.tests(spec.tests) if spec.tests else None
    judgement = await reader.metrics(spec.metrics) if spec.metrics else Judgement()
    is_copy_due = await _keep_artifacts(context, request, job, handle)
    has_artifacts = spec.artifacts or spec.gives_artifacts
    artifacts = await reader.artifacts(spec.artifacts) if has_artifacts and not is_copy_due else {}
    unpublished = await reader.files_to_publish(publish.files) if publish else []

    may_be_reused = job.pass_key and progress.attempt_outcome(job).conclusion == "success"
    is_needed = spec.gives_workspace or may_be_reused
    traces = await context.targets[job.target].backend.read_traces(handle) if is_needed else Traces()

    failure = await reader.failure(tests)
    reader.notes += failure_notes(spec, f"{failure.error}\n{failure.excerpt}")
    return Findings(
        tests=tests,
        measurements=judgement.measurements,
        new_baseline=judgement.new_baseline,
        error=failure.error,
        failed_command=failure.command,
        first_error=failure.excerpt,
        error_place=failure.place,
        artifacts=artifacts,
        kept_on=job.target if is_copy_due else None,
        is_copy_due=is_copy_due,
        outputs=step_files.outputs,
        refused_outputs=step_files.refused,
        summary=step_files.summary,
        **vars(traces),
        holds_own_path=reader.holds_own_path,
        handover_problem=reader.handover_problem and masker.mask_text(reader.handover_problem),
        unpublished=masker.mask_text(unpublished[0]) if unpublished else None,
        notes=tuple(masker.mask_text(note) for note in _few([*reader.notes, *reader.asides])),
        problem=masker.mask_text("; ".join(reader.problems)) or None,
    )


async def _keep_artifacts(context: DaemonContext, request: Request, job: Job, handle: Handle) -> bool:
    """Leave the artifacts on the target for its other jobs. Returns whether the daemon's copy can come later.

    It cannot if the job has secrets, since only that copy shows whether the artifacts hold one. Nor can it if
    another job may change the folder meanwhile.
    """
    spec = job.spec
    takers = (each.spec for each in request.jobs if spec.gives_artifacts and spec.key in each.spec.download)
    if not any(job.target in each.targets for each in takers) or any(in_buckets(spec.artifacts)):
        return False
    sizes: Mapping[str, int] = {}
    with suppress(UnavailableError):  # the copy meets that too, and waits for as long as it should
        sizes = await context.targets[job.target].backend.keep_artifacts(
            handle, context.spool.handover_path(job)
        )
    is_quick = len(sizes) <= QUICK_COPY_FILES and sum(sizes.values()) <= QUICK_COPY_BYTES
    cannot_wait = spec.secrets or spec.gives_workspace or spec.continues
    return not (is_quick or cannot_wait or len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_BYTES)


async def with_artifacts(context: DaemonContext, job: Job, handle: Handle) -> Findings:
    """The job's findings, once the copy that was due has been made. Raises UnavailableError to be called again."""
    masker = await context.maskers.of(job)
    reader = _FindingsReader(context, job, handle, masker)
    artifacts = await reader.artifacts(job.spec.artifacts)
    problem = job.findings.handover_problem or (
        reader.handover_problem and masker.mask_text(reader.handover_problem)
    )
    notes = (*job.findings.notes, *map(masker.mask_text, _few([*reader.notes, *reader.asides])))
    copied = {"artifacts": artifacts, "holds_own_path": reader.holds_own_path, "is_copy_due": False}
    return job.findings.model_copy(update=copied | {"handover_problem": problem, "notes": notes})


def _altered(name: str) -> str:
    return f"{quoted(name)} held a secret, so masking has changed it"


def _few(notes: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(notes))
    more = len(distinct) - MAX_NOTES
    return [*distinct[:MAX_NOTES], f"… and {more:,} more notes"] if more > 0 else distinct


class _FindingsReader:
    """Reads each kind of result of one attempt, and collects the notes and problems that turn up on the way."""

    def __init__(self, context: DaemonContext, job: Job, handle: Handle, masker: Masker) -> None:
        self.notes: list[str] = []
        self.asides: list[str] = []  # notes that give way to the others
        self.problems: list[str] = []
        self.handover_problem: str | None = None
        self.holds_own_path = False
        self._context = context
        self._job = job
        self._handle = handle
        self._masker = masker

    async def step_files(self) -> StepFiles:
        try:
            files = await self._context.targets[self._job.target].backend.read_step_files(self._handle)
        except UnavailableError as error:
            # A job that failed or was cancelled gets its verdict at once, whatever it may have written.
            outcome = self._handle.attempt.outcome
            if outcome and outcome.conclusion == "success" and self._waited() < EXTRAS_PATIENCE_SECONDS:
                raise
            self.notes.append(f"Its outputs and summary could not be read: {error}")
            self.handover_problem = self.notes[-1] if self._job.spec.gives_outputs else None
            return StepFiles()
        self.problems += filter(None, [files.problem])
        self.notes += (f"The output {quoted(name)} was refused: it holds a secret" for name in files.refused)
        if files.is_summary_cut:
            self.notes.append(f"GITHUB_STEP_SUMMARY was cut to the limit of {MAX_SUMMARY_BYTES >> 10} KiB")
        return files

    async def tests(self, spec: TestsSpec) -> TestReport:
        result = await self._evidence("tests", spec.files)
        files = [
            ReportFile(name, path, optional=name in result.unnamed and not name.endswith(_REPORT_SUFFIXES))
            for name, path in result.paths.items()
        ]
        if spec.log:
            files += self._own_log()
        reading = await asyncio.to_thread(read_reports, files, spec, self._sources, self._masker.mask_text)
        await _remove(result.folder)
        self.problems += filter(None, [reading.problem])
        if reading.problem and spec.files and not result.paths and self._job.spec.continues:
            self.problems.append("a report that an earlier job left in the workspace does not count")
        self.notes += reading.unreadable[1:]
        return reading.report

    async def metrics(self, spec: MetricsSpec) -> Judgement:
        result = await self._evidence("metrics", spec.files)
        record, job = self._context.record, self._job
        request = record.request_of(job)
        earlier = earlier_values(record, request, job)
        judgement = await asyncio.to_thread(judge_metrics, spec, result.paths, earlier)
        remember_values(record, request, job, spec.gates, judgement.measurements)
        await _remove(result.folder)
        self.problems += filter(None, [judgement.problem])
        self.notes += judgement.notes
        return judgement

    async def artifacts(self, globs: Sequence[str]) -> dict[str, int]:
        context, spec = self._context, self._job.spec
        result = await self.extras("artifacts", globs)
        if not (result.sizes or result.gaps):
            self.notes.append(f"No artifact matches {', '.join(globs)}")
        if spec.gives_artifacts:
            archive = context.spool.handover_path(self._job)
            min_free = context.config.housekeeping.min_free_mb << 20
            problem = await asyncio.to_thread(pack_artifacts, result, spec, archive, min_free)
            self.handover_problem = self.handover_problem or problem
            if self._job.pass_key:
                self.holds_own_path = await asyncio.to_thread(
                    names_a_workspace, result, context.config.instance
                )
        self.notes += (f"artifacts: {_altered(name)}" for name in sorted(result.masked))
        if context.storage is None and result.sizes:
            days = context.config.housekeeping.log_days
            until = datetime.fromtimestamp(context.clock(), UTC) + timedelta(days)
            self.notes.insert(
                0,
                f"Since no storage is configured, the artifacts are in {result.folder} on the daemon's host. "
                f"They stay until {until:%Y-%m-%d}, unless the daemon runs out of room",
            )
        return result.sizes if context.storage else {}

    async def files_to_publish(self, globs: Sequence[str]) -> list[str]:
        """Fetch them, and return why any will not be published. One that masking has changed never is."""
        result, spec = await self.extras("publish", globs), self._job.spec
        own = Globs(spec.evidence, spec.artifacts)
        unnamed = {name for name in result.paths if spec.shares_folder and not own.matches(name)}
        if unnamed:
            self.notes.append(
                f"publish: {quoted(min(unnamed))} is left out, since it may be another job's. Jobs that are in one "
                "workspace at the same time publish only files that are their own `artifacts`, `tests` or `metrics`"
            )
        for name in {*result.masked, *unnamed}:
            await asyncio.to_thread((result.folder / name).unlink, missing_ok=True)
        altered = [_altered(name) for name in sorted({*result.masked} - unnamed)]
        self.notes += (f"publish: {each}" for each in altered)
        return altered + result.gaps

    async def extras(self, purpose: str, globs: Sequence[str]) -> FetchResult:
        """Fetch files that the verdict does not depend on.

        It does not wait for S3, and a missing file is only a note.
        """
        try:
            result = await self._fetch(purpose, globs, patient=False)
        except UnavailableError as error:
            if self._waited() < EXTRAS_PATIENCE_SECONDS:
                raise
            result = FetchResult(self._context.spool.job_folder(self._job) / purpose, gaps=[str(error)])
            await _remove(result.folder)  # it is not known which of the files that did arrive were masked
        self.notes += (f"{purpose}: {gap}" for gap in result.gaps)
        return result

    async def failure(self, tests: TestReport | None) -> Failure:
        ended = progress.attempt_outcome(self._job).conclusion if self._handle.attempt.outcome else "failure"
        if tests and tests.failures and ended in ("success", "failure"):
            first = tests.failures[0]
            if not first.message:  # CTest's report does not say how a test ended, but its log does
                found = await asyncio.to_thread(self._failure_in_log, hung=False)
                if found.error.startswith(f"{first.name}: "):
                    return Failure(found.error)
            return Failure(wording.test_error(tests))
        if ended == "failure":
            return await asyncio.to_thread(self._failure_in_log, hung=False)
        if ended == "timed_out":
            hang = await read_hang(self._context, self._job)
            in_log = await asyncio.to_thread(self._failure_in_log, hung=True)
            excerpt = "\n\n".join(filter(None, [hang.details, in_log.excerpt]))
            if hang.summary:
                return Failure(hang.summary, excerpt=excerpt)
            return in_log._replace(excerpt=excerpt)
        if self.problems:  # these are its reason, though the log may show what led to them
            return Failure(excerpt=(await asyncio.to_thread(self._failure_in_log, hung=False)).excerpt)
        return Failure()

    def _failure_in_log(self, hung: bool) -> Failure:
        with suppress(FileNotFoundError), self._context.spool.log_path(self._job).open("rb") as log:
            log.seek(self._handle.attempt.log_start)
            return find_failure(log, self._job.log.streams, self._masker.mask_text, hung, self._sources)
        return Failure()

    async def _evidence(self, purpose: str, globs: Sequence[str]) -> FetchResult:
        """Fetch files that decide the verdict.

        A missing one fails the job, since it may be the one with the failure.
        """
        result = await self._fetch(purpose, globs, patient=self._waited() < S3_PATIENCE_SECONDS)
        gaps = [f"{purpose}: {gap}" for gap in result.gaps]
        self.problems += gaps[:1]
        self.notes += gaps[1:]
        return result

    async def _fetch(self, purpose: str, globs: Sequence[str], patient: bool) -> FetchResult:
        context, job = self._context, self._job
        target, folder = context.targets[job.target], context.spool.job_folder(job) / purpose
        fetcher = Fetcher(context.config, target, self._handle, self._masker, folder, patient)
        result = await fetcher.fetch(globs)
        self.asides += result.notes
        return result

    def _waited(self) -> float:
        attempt = self._handle.attempt
        return self._context.clock() - (attempt.ended_at or attempt.submitted_at)

    def _own_log(self) -> list[ReportFile]:
        log = self._job.log
        if log.cut:
            self.problems.append(
                f"Not all tests in the log can be read, since part of it is missing: {log.cut}"
            )
        path, start = self._context.spool.log_path(self._job), self._handle.attempt.log_start
        return [ReportFile("the job's log", path, log_start=start)] if log.size else []

    def _sources(self) -> RepositoryFiles:
        """The repository's file names, for annotations.

        They come from any source of the request, since a job may have none.
        """
        lists = sorted(self._context.spool.request_folder(self._job.request_id).glob("source*.names"))
        return sources_in(lists[-1]) if lists else RepositoryFiles()


async def _remove(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
