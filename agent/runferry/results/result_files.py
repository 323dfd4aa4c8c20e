"""status.json, sitrep.json and badge.json, in the shape that hand-written workflows give them.

Those workflows build them with `jq --arg`, so their readers expect every value to be a string.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from runferry.model.data.outcome import TestCounts
from runferry.model.protocol.reply import JobReport

Document = dict[str, object]


def job_files(job: JobReport) -> dict[str, Document]:
    """What goes into a job's folder, by file name."""
    exitcode = "" if job.exitcode is None else str(job.exitcode)
    status: Document = {"state": job.state or "", "exitcode": exitcode, "conclusion": job.conclusion or ""}
    files = {"status.json": status}
    if job.new_baseline is not None:
        files["baseline.json"] = {**job.new_baseline}
    return files if job.tests is None else files | _reports(job.name, job.conclusion, job.tests)


def request_files(name: str, conclusion: str | None, jobs: Sequence[JobReport]) -> dict[str, Document]:
    """What goes beside result.json: the same reports over all jobs, and each job's under `jobs`."""
    files = _reports(name, conclusion, combined_counts((job.conclusion, job.tests) for job in jobs))
    files["sitrep.json"]["jobs"] = {
        job.slug: _reports(job.name, job.conclusion, _counts(job.conclusion, job.tests))["sitrep.json"]
        for job in jobs
    }
    return files


def combined_counts(jobs: Iterable[tuple[str | None, TestCounts | None]]) -> TestCounts:
    """Adds up (conclusion, tests) pairs."""
    sums: Counter[str] = Counter()
    for conclusion, tests in jobs:
        sums.update(_counts(conclusion, tests).model_dump())
    return TestCounts(**sums)


def badge(label: str, conclusion: str | None, counts: TestCounts) -> Document:
    """For shields.io's endpoint badges. Only the verdict can make it green."""
    message = f"Passed {counts.passed} out of {_judged(counts)}."
    if conclusion != "success" and not counts.failed + counts.errors:
        message += f" Result: {(conclusion or 'unknown').replace('_', ' ')}."
    color = {"success": "brightgreen", "failure": "red", "timed_out": "red"}.get(
        conclusion or "", "lightgrey"
    )
    if conclusion == "success" and not _judged(counts):
        message, color = "Nothing ran.", "lightgrey"
    return {"schemaVersion": 1, "label": label, "message": message, "color": color}


def _counts(conclusion: str | None, tests: TestCounts | None) -> TestCounts:
    """A job without test reports counts as one test."""
    kind = {"success": "passed", "failure": "failed", "timed_out": "failed"}.get(conclusion or "", "skipped")
    return tests or TestCounts(total=1, **{kind: 1})


def _judged(counts: TestCounts) -> int:
    return counts.total - counts.skipped


def _reports(label: str, conclusion: str | None, counts: TestCounts) -> dict[str, Document]:
    shield = badge(label, conclusion, counts)
    summary = f"All tests: {_judged(counts)}. Passed: {counts.passed}. Failed: {counts.failed}."
    sitrep: Document = {
        "summary": summary + (f" Errors: {counts.errors}." if counts.errors else ""),
        "errors": str(counts.errors),
        "total_tests": str(_judged(counts)),
        "passed_tests": str(counts.passed),
        "failed_tests": str(counts.failed),
        "skipped_tests": str(counts.skipped),
        "badge_label": label,
        "badge_color": shield["color"],
        "badge_message": shield["message"],
        "conclusion": conclusion or "",
    }
    return {"sitrep.json": sitrep, "badge.json": shield}
