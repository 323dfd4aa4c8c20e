"""Who gets a target's free slots. Counts come from the record each time, never from a counter beside it."""

import heapq
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from runferry.model.data.state import Job


def share_slots(ready: Mapping[str, Sequence[Job]], active: Counter[str], slots: int) -> list[Job]:
    """Each slot goes to the repository with the fewest jobs on the target, or else to the job that waited longest.

    Both mappings are by repository: the jobs that its own limits let through, in order, and its jobs on this target.
    """
    lines = {name: deque(jobs[:slots]) for name, jobs in ready.items()}
    turns = [(active[name], line[0].ready_at or 0, name) for name, line in lines.items() if line]
    heapq.heapify(turns)
    chosen: list[Job] = []
    while turns and len(chosen) < slots:
        count, _, name = heapq.heappop(turns)
        line = lines[name]
        chosen.append(line.popleft())
        if line:
            heapq.heappush(turns, (count + 1, line[0].ready_at or 0, name))
    return chosen
