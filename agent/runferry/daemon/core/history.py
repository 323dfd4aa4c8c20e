"""Keeps the results of jobs on the default branch, and compares each failure with them. No verdict depends on that."""

import posixpath
from contextlib import suppress

from runferry.daemon.core.context import DaemonContext
from runferry.errors import DiskError
from runferry.followup.conditions import speaks_for_default_branch
from runferry.model.common.images import pinned_digest
from runferry.model.data.outcome import Findings, Outcome, TestReport
from runferry.model.data.state import Job, Request
from runferry.model.rules import flakiness, progress, usage
from runferry.model.rules.flakiness import JOB, JobResult, PastResults, short_name
from runferry.model.rules.needs import Needs
from runferry.model.rules.pass_keys import definition, digest
from runferry.results.wording import failed_tests, test_error
from runferry.store import history as stored
from runferry.store.database import Connection


async def with_histories(context: DaemonContext, job: Job, outcome: Outcome, findings: Findings) -> Findings:
    """The findings of a job that is about to end, with the history of each failure and the new ones first."""
    if not progress.is_own_failure(progress.job_verdict(outcome, findings)):
        return findings
    request = context.record.request_of(job)
    now = _result(request, job, findings, has_failed=True)

    def compare(connection: Connection) -> Findings:
        results = stored.results(_series(request, job), 0, connection)
        if speaks_for_default_branch(request):
            # A slow run or a re-run is not judged by the commits that came after it.
            results = [each for each in results if each.run <= now.run]
        return flakiness.with_histories(
            findings, PastResults(results), now, request.origin.repository.default_branch
        )

    with suppress(DiskError):  # the record's outage is logged, and no verdict waits for this
        found = await context.record.query(compare)
        if findings.problem and findings.tests and found.tests:  # both of these name the first failure
            problem = findings.problem.replace(failed_tests(findings.tests), failed_tests(found.tests))
            error = (
                test_error(found.tests) if findings.error == test_error(findings.tests) else findings.error
            )
            return found.model_copy(update={"problem": problem, "error": error})
        return found
    return findings


def remember(context: DaemonContext, job: Job) -> None:
    """Store the result of a job that has just ended, in the commit that stores its verdict."""
    if job.spec.is_allocation or not (job.outcome and (job.attempts or job.reused_from)):
        return
    request, has_failed = context.record.request_of(job), progress.is_own_failure(job.outcome)
    if speaks_for_default_branch(request) and (has_failed or job.outcome.conclusion == "success"):
        result = _result(request, job, job.findings, has_failed)
        context.record.write(stored.add(_series(request, job), job.id, context.clock(), result))


def _series(request: Request, job: Job) -> str:
    submission = request.intent.submission
    file = posixpath.normpath(submission.file)
    return digest([request.origin.repository.id, file, submission.name_suffix, job.spec.name])[:24]


def _result(request: Request, job: Job, findings: Findings, has_failed: bool) -> JobResult:
    origin, report = request.origin, findings.tests or TestReport()
    histories = {JOB: findings.history} | {short_name(case.name): case.history for case in report.failures}
    failed = {
        name: (each and each.since) or origin.sha[:12] for name, each in histories.items() if has_failed
    }
    retried = [short_name(case.name) for case in report.flaky if job.attempts]
    if not has_failed and any(
        each.outcome and progress.is_own_failure(each.outcome) for each in job.attempts
    ):
        retried.append(JOB)
    are_all_named = report.counts.failed + report.counts.errors <= len(report.failures)
    return JobResult(
        repository=origin.repository.name,
        file=posixpath.normpath(request.intent.submission.file),
        job=job.spec.name,
        run=origin.run_id or 0,
        code=_code(request, job)[:16],
        gpu_seconds=round(usage.gpu_seconds(job, 0), 1),
        failed=failed,
        retried=tuple(name for name in retried if name not in failed),
        tests=report.counts.total if are_all_named else 0,
    )


def _code(request: Request, job: Job) -> str:
    """A digest that is equal for runs of the same code.

    If an image's digest is unknown, only re-runs share it.
    """
    origin = request.origin
    images = [pinned_digest(each) or job.image_ids.get(each) or origin.run_id for each in job.demand.images]
    code = job.pass_key if job.spec.reuse else [origin.sha, definition(request, job, Needs(request.jobs))]
    return digest([code, images])
