"""Which jobs of a request a job waits for, directly and through others."""

import graphlib
from collections.abc import Sequence
from functools import cached_property

from runferry.model.data.state import Job


def by_key(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """The jobs of each key, with every key after those that it needs."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.spec.key, []).append(job)
    order = graphlib.TopologicalSorter({key: group[0].spec.needs for key, group in groups.items()})
    return {key: groups[key] for key in order.static_order()}


def place_of(job: Job) -> tuple[str, str | None]:
    """Jobs with the same place wait for the same jobs, so what follows from those is worked out once for all."""
    return job.spec.key, job.spec.continues


class Needs:
    """The graph of one request's jobs."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.groups = by_key(jobs)
        self.in_order = [job for group in self.groups.values() for job in group]
        self._by_name = {job.spec.name: job for job in jobs}

    def under(self, job: Job, key: str) -> list[Job]:
        """The jobs that it waits for under one key of its `needs`."""
        continued = self.continued(job) if key == job.spec.workspace else None
        return [continued] if continued else self.groups[key]

    def continued(self, job: Job) -> Job | None:
        """The job in whose workspace it runs."""
        return self._by_name.get(job.spec.continues or "")

    def folder_owner(self, job: Job) -> str:
        """The id of the job that began the folder in which it runs."""
        continued = self.continued(job)
        return self.folder_owner(continued) if continued else job.id

    def in_same_folder(self, job: Job) -> list[Job]:
        return self._by_folder[self.folder_owner(job)]

    @cached_property
    def _by_folder(self) -> dict[str, list[Job]]:
        folders: dict[str, list[Job]] = {}
        for job in self.in_order:
            folders.setdefault(self.folder_owner(job), []).append(job)
        return folders

    def direct(self, job: Job) -> list[Job]:
        return [each for key in job.spec.needs for each in self.under(job, key)]

    def upstream(self, *jobs: Job) -> list[Job]:
        """All that any of these wait for, the nearest first."""
        found: dict[str, Job] = {}
        visited, waiting = set(), list(jobs)
        for job in waiting:  # grows as it goes
            if place_of(job) not in visited:
                visited.add(place_of(job))
                new = {each.id: each for each in self.direct(job) if each.id not in found}
                found |= new
                waiting += new.values()
        return list(found.values())
