"""Which of a target's nodes jobs keep away from, and which have failed jobs lately. Pure decisions.

To avoid a node is only a wish that goes with each submit. A job that could run nowhere else still gets it,
and the scheduler's own state of the node is never changed.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from pydantic import BaseModel

from runferry.model.common.base import Value
from runferry.model.data.state import Attempt

NODE_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,149}", re.ASCII)
MAX_NAMED = 8
AVOIDED_SHARE = 0.1
RECENT_SECONDS = 24 * 3600
MAX_FAILURES = 1000


class Avoided(Value):
    """Why all jobs keep away from a node, and for how long."""

    evidence: str
    since: float
    until: float | None = None  # None for a node that the operator named


class NodeHistory(BaseModel):
    """What the record holds on the nodes of one target."""

    avoided: dict[str, Avoided] = {}
    failures: list[tuple[float, str]] = []  # the time and a node of each failed attempt, oldest first

    def avoided_at(self, now: float) -> dict[str, Avoided]:
        return {node: each for node, each in self.avoided.items() if each.until is None or now < each.until}

    def recent_failures(self, now: float) -> Counter[str]:
        return Counter(node for at, node in self.failures if now - at < RECENT_SECONDS)

    def add_failure(self, nodes: Iterable[str], now: float) -> None:
        recent = [(at, node) for at, node in self.failures if now - at < RECENT_SECONDS]
        self.failures = [*recent, *((now, node) for node in nodes)][-MAX_FAILURES:]

    def avoid_if_room(self, node: str, avoided: Avoided, node_count: int) -> bool:
        """Whether the node is avoided now. The share is small, so that a faulty check cannot empty a cluster."""
        self.avoided = self.avoided_at(avoided.since)
        if (earlier := self.avoided.get(node)) and earlier.until is None:
            return True
        if earlier or len(self.avoided) < most_avoided(node_count):
            self.avoided[node] = avoided
        return node in self.avoided


def most_avoided(node_count: int) -> int:
    return max(1, int(node_count * AVOIDED_SHARE)) if node_count else 0


def history_key(target: str) -> str:
    """The name of the target's `NodeHistory` among the record's facts."""
    return f"nodes:{target}"


def nodes_to_avoid(avoided: Iterable[str], earlier: Sequence[Attempt]) -> list[tuple[str, ...]]:
    """The lists for `Launch.avoid`, longest first. A job that cannot do without the nodes of one tries the next."""
    unhealthy = {node for attempt in earlier for node in attempt.unhealthy}
    bad = unhealthy.union(avoided)
    choices = (bad.union(*(attempt.nodes for attempt in earlier)), bad, unhealthy)
    return list(dict.fromkeys(tuple(sorted(choice)) for choice in choices if choice))


def name_nodes(nodes: Collection[str]) -> str:
    more = f" and {len(nodes) - MAX_NAMED:,} more" if len(nodes) > MAX_NAMED else ""
    return ", ".join(islice(nodes, MAX_NAMED)) + more
