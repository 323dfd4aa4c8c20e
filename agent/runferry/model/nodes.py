"""What the daemon knows of a target's nodes."""

from collections.abc import Collection
from itertools import islice

MOST_NAMED = 8


def name_nodes(nodes: Collection[str]) -> str:
    more = f" and {len(nodes) - MOST_NAMED:,} more" if len(nodes) > MOST_NAMED else ""
    return ", ".join(islice(nodes, MOST_NAMED)) + more
