"""What a job takes from the jobs that it needs: their outputs, and with `download` their artifacts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from runferry.model.common.wording import InputErrors, quoted
from runferry.model.data.late_values import LOOKUP, split_lookup
from runferry.model.data.plan import JobSpec
from runferry.model.runfile.syntax.shapes import Shape

T = TypeVar("T")


class Placeholders(dict[str, str]):
    """By lookup, what stands in one job's plan for an output. Each is made when it is first looked up."""

    def __init__(self, job_id: str, needs: Collection[str]) -> None:
        self._job_id, self._needs = job_id, needs

    def __contains__(self, lookup: object) -> bool:
        match = LOOKUP.fullmatch(str(lookup))
        return match is not None and match["key"] in self._needs

    def __missing__(self, lookup: str) -> str:
        if lookup not in self:
            raise KeyError(lookup)
        self[lookup] = f"output-{len(self)}-for-{self._job_id}"  # the id keeps it apart from the user's text
        return self[lookup]


def taking_outputs(shape: Shape[T]) -> Shape[T]:
    """The same shape, in which outputs can be looked up too."""
    return replace(shape, read=lambda node, scope, key: shape.read(node, scope.knowing(scope.outputs), key))


def flag_givers(jobs: Sequence[JobSpec]) -> tuple[JobSpec, ...]:
    """Tell each job whether others take its outputs or artifacts. Raises InputError if it can have none."""
    without_artifacts = {job.key for job in jobs if not job.left_out} - {
        job.key for job in jobs if job.artifacts
    }
    manifests = {job.key for job in jobs if job.manifest}
    errors = [
        f"{job.where}: the job {quoted(job.key)} {reason}."
        for job in jobs
        for reason in _impossible(job, without_artifacts, manifests)
    ]
    if errors:
        raise InputErrors(list(dict.fromkeys(errors)))  # the jobs of a matrix tend to repeat one
    downloaded = {key for job in jobs for key in job.download}
    looked_up = {split_lookup(lookup)[0] for job in jobs for lookup in job.awaited.values()}
    return tuple(
        job.model_copy(
            update={"gives_artifacts": job.key in downloaded, "gives_outputs": job.key in looked_up}
        )
        for job in jobs
    )


def _impossible(job: JobSpec, without_artifacts: set[str], manifests: set[str]) -> Iterator[str]:
    for key in job.download:
        if key not in job.needs:
            yield f"downloads {quoted(key)}, which is not under its 'needs'"
        elif key in without_artifacts:
            yield f"downloads {quoted(key)}, which has no 'artifacts'"
    for lookup in job.awaited.values():
        if split_lookup(lookup)[0] in manifests:
            yield f"looks up {lookup}, but a manifest has no $GITHUB_OUTPUT. Only 'run' and 'script' jobs do"
