"""What `runferry list` shows of a request. The record keeps it also for a request that was not admitted."""

from typing import Literal

from runferry.model.common.base import Value
from runferry.model.data.origin import Origin
from runferry.model.data.state import Job

Unadmitted = Literal["held", "refused", "withdrawn", "lost"]


class ListEntry(Value):
    """One row of the table `listing`. A field is None if the request was unreadable, or did not prove its origin."""

    id: str | None = None
    deployment: int | None = None
    at: float  # when it was admitted, or else posted
    repository: str
    name: str | None = None
    actor: str | None = None
    event: str | None = None
    ref: str | None = None
    sha: str | None = None
    head_sha: str | None = None
    run: int | None = None
    pull: int | None = None
    # Stored only if it is `Unadmitted`. Readers get the conclusion or "open" otherwise.
    state: str | None = None
    reason: str | None = None

    def with_origin(self, origin: Origin) -> "ListEntry":
        known = origin.model_dump(include={"actor", "event", "ref", "sha", "head_sha"})
        return self.model_copy(update=known | {"run": origin.run_id, "pull": origin.pull_request})


def names_of(job: Job) -> set[str]:
    """Every word by which the operator may mean it."""
    native_ids = filter(None, (attempt.native_id for attempt in job.attempts))
    return {job.id, job.spec.name, job.spec.key, job.spec.slug, *native_ids}
