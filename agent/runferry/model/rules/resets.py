"""When a job that continues in another's folder may try again there. Pure decisions.

`make` would take a file of the failed try for a result, so the folder is first reset to the files that the
continued job left. Nobody can tell whose the other files are. So the retry waits until no job is in the
folder, and it is given up if a later job needs the files of a job that the reset would remove.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from runferry.model.data.state import Job
from runferry.model.rules.needs import Needs


@dataclass(frozen=True)
class FolderInUse:
    """Another job is in the folder, or enters it first."""


@dataclass(frozen=True)
class NothingToRemove:
    """The failed try never started."""


@dataclass(frozen=True)
class Reset:
    """The first of these jobs to enter the folder resets it to the files of the attempt with this mark."""

    jobs: list[Job]
    kept_mark: str


@dataclass(frozen=True)
class WouldLoseFiles:
    of: Job


def decide(
    needs: Needs, job: Job, starting: Collection[str]
) -> FolderInUse | NothingToRemove | Reset | WouldLoseFiles:
    """For a job that awaits a reset. `starting` has the ids of the jobs that nothing in the request holds back."""
    sharing, kept = [each for each in needs.in_same_folder(job) if each.phase != "done"], needs.continued(job)
    assert kept
    if any(map(is_in_folder, sharing)):
        return FolderInUse()
    losing = _lost_by_retry(needs, kept)
    # If a reset would remove needed files, jobs that can start go first: they may be the ones that need them.
    if losing and any(each.id in starting and not each.awaits_reset for each in sharing):
        return FolderInUse()
    if not has_used_folder(job):
        return NothingToRemove()
    return WouldLoseFiles(losing) if losing else Reset(sharing, kept_mark(kept))


def is_in_folder(job: Job) -> bool:
    return job.stage not in ("blocked", "done")


def has_used_folder(job: Job) -> bool:
    """Whether its latest attempt may have written to a folder that is not its own."""
    return bool(job.spec.continues and job.attempts[-1].started_at)


def kept_mark(job: Job) -> str:
    """The mark of the attempt that listed the files which the job left."""
    return job.reused_from.mark if job.reused_from else job.attempts[-1].mark


def losing_files(needs: Needs, kept: Job, running: Sequence[Job], downloaded: Iterable[Job]) -> list[Job]:
    """The jobs whose files would go if the folder were reset to those of `kept`, though `running` may need them.

    `downloaded` are the jobs whose artifacts may point into their folder.
    """
    owner = needs.folder_owner(kept)
    needed = [*needs.upstream(*(job for job in running if needs.folder_owner(job) == owner)), *downloaded]
    safe = {job.id for job in (kept, *needs.upstream(kept))}
    return [job for job in needed if job.id not in safe and needs.folder_owner(job) == owner]


def _lost_by_retry(needs: Needs, kept: Job) -> Job | None:
    """A job that has ended, and whose files a reset for a retry would take from one that has not."""
    running = [job for job in needs.in_order if job.phase != "done" and not job.spec.left_out]
    downloaded = (each for job in running for key in job.spec.download for each in needs.groups[key])
    losing = losing_files(needs, kept, running, downloaded)
    return next((job for job in losing if job.phase == "done" and (job.attempts or job.reused_from)), None)
