"""The nodes that `status` lists: those that are avoided, and those on which jobs have failed lately."""

from runferry.model.base import Json
from runferry.model.config import Config
from runferry.model.nodes import NodeHistory, history_key
from runferry.operator.reading import Reader
from runferry.store import queries


def troubled_nodes(config: Config, reader: Reader, now: float) -> list[Json]:
    """Avoided ones first, and then by their number of failures."""
    found: list[Json] = []
    for target in config.targets:
        history = NodeHistory.model_validate(queries.fact(history_key(target), reader.connection) or {})
        avoided, failures = history.avoided_at(now), history.recent_failures(now)
        found += [
            {
                "target": target,
                "name": node,
                "failures": failures[node],
                "avoided": avoided[node].model_dump() if node in avoided else None,
            }
            for node in sorted({*avoided, *failures})
        ]
    return sorted(found, key=lambda node: (not node["avoided"], -node["failures"]))
