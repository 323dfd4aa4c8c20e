"""A mark is the name of one attempt, by which it is recognised on its target."""

import re


def make_mark(instance: str, job_id: str, serial: int, place: int = 0) -> str:
    """A DNS label of at most 63 characters. No two submits to one place share a serial.

    The place, counted from 1, says which of a job's targets or of a step's allocations got the attempt.
    """
    return f"rf-{instance}-{job_id}-{serial}" + (f"p{place}" if place else "")


def serial_and_place(mark: str) -> tuple[int, int]:
    """Each is 0 if the mark has none."""
    found = re.search(r"-([0-9]+)(?:p([0-9]+))?$", mark)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def job_id_of(mark: str) -> str:
    return mark.split("-", 2)[-1].rpartition("-")[0]
