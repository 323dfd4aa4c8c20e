"""Advice for the keys, contexts and variables that people know from GitHub Actions."""

import re
import tomllib
from pathlib import Path

TABLES: dict[str, dict[str, str]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def advice(table: str) -> dict[str, str]:
    """By name. A key of the file may hold several names."""
    return {name: text for names, text in TABLES[table].items() for name in names.split()}


def advice_for_lookup(name: str) -> str | None:
    """The advice for a lookup such as `github.event.number`, else for `github.event`, else for `github`."""
    known, parts = advice("contexts"), re.sub(r"^needs\.[^.]+", "needs.KEY", name).split(".")[:3]
    starts = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    return next((known[start] for start in starts if start in known), None)
