"""The targets' shell code lives in whole .sh files. Python only chooses among them and gives them values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from shlex import join, quote

Value = str | int | bool | Sequence[str] | None
Values = Mapping[str, Value]

# Read at the start, since an upgrade replaces the files under a running daemon. Names are like "slurm/srun.sh".
_FOLDER = Path(__file__).parent
SCRIPTS = {path.relative_to(_FOLDER).as_posix(): path.read_text() for path in _FOLDER.rglob("*.sh")}


@dataclass(frozen=True)
class Piece:
    """One concern of a batch job's scripts, such as its scheduler or its container runtime."""

    scripts: Sequence[str] = ()  # of SCRIPTS, for batch.sh. Their functions replace those of earlier pieces
    values: Values = field(default_factory=dict)  # for values.sh
    task_scripts: Sequence[str] = ()  # of SCRIPTS, for task.sh
    files: Mapping[str, str] = field(default_factory=dict)  # for job/, by name
    private: Mapping[str, str] = field(default_factory=dict, repr=False)  # for job/private/


def assignments(values: Values) -> str:
    """Sets rf_NAME for each name. True is 1, False and None are empty, and a list is a bash array."""
    return "".join(f"rf_{name}={_word(value)}\n" for name, value in values.items())


def _word(value: Value) -> str:
    if value is None or isinstance(value, bool):
        return "1" if value else "''"
    return quote(str(value)) if isinstance(value, str | int) else f"({join(value)})"


def with_values(script: str, **values: Value) -> str:
    """One of SCRIPTS, for a shell that is given text and no files."""
    return assignments(values) + SCRIPTS[script]


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={quote(value)}\n" for name, value in variables.items())
