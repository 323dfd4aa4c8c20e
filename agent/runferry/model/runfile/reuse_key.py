"""A job's `reuse`: true, false, or the limits within which an earlier pass counts."""

import re

from runferry.model.plan import Reuse
from runferry.model.runfile.shapes import (
    BOOLEAN,
    BadValueError,
    Key,
    converted,
    mapping_or,
    one_line,
    section,
)
from runferry.model.runfile.values import DECIMAL, GLOB, glob_list

MAX_AGE_HOURS = 720


def _hours(text: str) -> float:
    if not (re.fullmatch(DECIMAL, text) and 0 < float(text) <= MAX_AGE_HOURS):
        raise BadValueError(f"must be a number of hours above 0 and up to {MAX_AGE_HOURS}")
    return float(text)


REUSE = mapping_or(
    converted(BOOLEAN, lambda wanted: Reuse() if wanted else None),
    section(
        Reuse,
        {
            "paths": Key(
                glob_list(GLOB, may_be_empty=False), "Globs of the files that count. Default: the whole tree."
            ),
            "max-age-hours": Key(one_line(_hours), "How old the pass may be. Default: 24."),
        },
    ),
)
