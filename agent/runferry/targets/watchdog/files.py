"""The watchdog's shell files and values, for a batch job and for a pod."""

import math
from pathlib import Path

from runferry.model.common.globs import Globs, as_expressions, top_folders
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.targets.shell import Piece, Values

SCRIPTS = ("globs.sh", "watchdog/stacks.sh", "watchdog/silence.sh")
FILES = {"sitecustomize.py": Path(__file__).with_name("sitecustomize.py").read_text()}


def silence_seconds(spec: JobSpec) -> int | None:
    return math.ceil(spec.silence_minutes * 60) if spec.silence_minutes else None


def values(spec: JobSpec) -> Values:
    logs = spec.logs if spec.silence_minutes else ()
    return {
        "silence_seconds": silence_seconds(spec),
        "log_rules": "\n".join(as_expressions(logs)),
        "log_roots": "\n".join(top_folders(Globs(logs))),
    }


def for_batch_job(spec: JobSpec) -> Piece:
    """A scheduler's piece may give another limit."""
    own = {"is_watched": not spec.is_allocation, **limit(spec.timeout_minutes or DEFAULT_TIMEOUT_MINUTES)}
    return Piece([*SCRIPTS, "watchdog/batch.sh"], {**values(spec), **own}, ["watchdog/task.sh"], FILES)


def limit(minutes: float) -> Values:
    return {"limit_seconds": math.ceil(minutes * 60)}
