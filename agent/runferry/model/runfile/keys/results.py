"""A job's `tests` and `metrics`: the keys that hold its files to a standard."""

import re
from typing import Any

from runferry.model.data.plan import Gate, MetricsSpec, TestsSpec
from runferry.model.runfile.syntax.shapes import (
    BOOLEAN,
    LINE,
    BadValueError,
    Key,
    choice,
    converted,
    many,
    mapping_or,
    one_line,
    section,
    whole_number,
)
from runferry.model.runfile.syntax.values import DECIMAL, FILE, GLOB_OR_PREFIX, glob_list

_FILES = glob_list(GLOB_OR_PREFIX, may_be_empty=False)


def _tests(**fields: Any) -> TestsSpec:
    tests = TestsSpec(**fields)
    if not (tests.files or tests.log):
        raise BadValueError("needs 'files', or 'log: true'")
    if "min_files" in fields and not tests.files:
        raise BadValueError("has 'min-files' but no 'files'")
    return tests


def _tests_in(files: tuple[str, ...]) -> TestsSpec:
    if files[0].lower() in ("true", "false"):
        raise BadValueError("takes globs of test reports. To read the job's own log, write {log: true}")
    return TestsSpec(files=files)


def _tolerance(text: str) -> tuple[float, bool]:
    match = re.fullmatch(rf"({DECIMAL}(?:[eE]-?[0-9]{{1,2}})?) ?(%?)", text)
    if not match:
        raise BadValueError("must be a percentage such as 5%, or an amount such as 0.01")
    return (float(match[1]) / 100, True) if match[2] else (float(match[1]), False)


def _gate(tag: str, tolerance: tuple[float, bool], baseline_key: str = "", **fields: Any) -> Gate:
    amount, relative = tolerance
    return Gate(tag=tag, baseline_key=baseline_key or tag, tolerance=amount, relative=relative, **fields)


TESTS = mapping_or(
    converted(_FILES, _tests_in),
    section(
        _tests,
        {
            "files": Key(_FILES, "Globs in the workspace, or s3:// prefixes, of test reports."),
            "log": Key(BOOLEAN, "Read pytest's output in the job's own log."),
            "min-files": Key(whole_number(1), "Fail with fewer reports than this."),
            "min-tests": Key(
                whole_number(0, 10**9), "Fail with fewer tests than this. With 0, all may skip."
            ),
        },
    ),
)

_GATE = section(
    _gate,
    {
        "tag": Key(LINE, "The metric's name in the job's files.", required=True),
        "baseline-key": Key(LINE, "Its name in the baseline. Default: the tag."),
        "better": Key(choice("higher", "lower"), "Which way is better: higher or lower.", required=True),
        "tolerance": Key(one_line(_tolerance), "How much worse it may be: 5%, or an amount.", required=True),
        "skip-steps": Key(whole_number(0, 10**9), "Warm-up steps to leave out."),
        "aggregate": Key(choice("mean", "median", "last", "min", "max"), "How steps become one value."),
    },
)

METRICS = section(
    MetricsSpec,
    {
        "files": Key(_FILES, "Globs of TensorBoard event files or JSON files.", required=True),
        "baseline": Key(FILE, "A JSON file in the repository.", required=True),
        "gates": Key(many(_GATE, may_be_empty=False), "The metrics to hold to it.", required=True),
    },
)
