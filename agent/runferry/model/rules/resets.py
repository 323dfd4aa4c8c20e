"""When a job that continues in another's folder may try again there. Pure decisions.

`make` would take a file of the failed try for a result, so the folder is first reset to the files that the
continued job left. Nobody can tell whose the other files are. So the retry waits until no job is in the
folder, and it is given up if a later job needs the files of a job that the reset would remove.
"""

from collections.abc import Iterable, Sequence

from runferry.model.data.state import Job
from runferry.model.rules.needs import Needs


def has_used_folder(job: Job) -> bool:
    """Whether its latest attempt may have written to a folder that is not its own."""
    return bool(job.spec.continues and job.attempts[-1].started_at)


def kept_mark(job: Job) -> str:
    """The mark of the attempt that listed the files which the job left."""
    return job.reused_from.mark if job.reused_from else job.attempts[-1].mark


def unfinished_in_folder(needs: Needs, job: Job) -> list[Job]:
    owner = needs.folder_owner(job)
    return [each for each in needs.in_order if each.phase != "done" and needs.folder_owner(each) == owner]


def losing_files(needs: Needs, kept: Job, running: Sequence[Job], downloaded: Iterable[Job]) -> list[Job]:
    """The jobs whose files would go if the folder were reset to those of `kept`, though `running` may need them.

    `downloaded` are the jobs whose artifacts may point into their folder.
    """
    owner = needs.folder_owner(kept)
    needed = [*needs.upstream(*(job for job in running if needs.folder_owner(job) == owner)), *downloaded]
    safe = {job.id for job in (kept, *needs.upstream(kept))}
    return [job for job in needed if job.id not in safe and needs.folder_owner(job) == owner]


def lost_by_retry(needs: Needs, kept: Job) -> Job | None:
    """A job that has ended, and whose files a reset for a retry would take from one that has not."""
    running = [job for job in needs.in_order if job.phase != "done" and not job.spec.left_out]
    downloaded = (each for job in running for key in job.spec.download for each in needs.groups[key])
    losing = losing_files(needs, kept, running, downloaded)
    return next((job for job in losing if job.phase == "done" and (job.attempts or job.reused_from)), None)
