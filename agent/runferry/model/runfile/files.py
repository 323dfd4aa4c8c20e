"""Reads a run file and the files that it names from a checkout, to be sent with a request."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from runferry.errors import InputError
from runferry.model.common.files import read_text
from runferry.model.common.wording import quoted
from runferry.model.common.yaml import MAX_BYTES, Located
from runferry.model.data.submission import Submission
from runferry.model.runfile.plan import plan_with


def read_files(
    file: str,
    vars: Mapping[str, str],
    only: Sequence[str],
    github: Mapping[str, str],
    root: Path,
    text: str | None = None,
) -> dict[str, str]:
    """The texts for `Submission.files`, with the run file's under `file`. A bad run file is refused here.

    The run file may lie anywhere, or be given as `text`. What it names must lie inside `root`.
    """
    files = {file: text or read_text(root / file, file, MAX_BYTES)}

    def read_file(path: str, at: Located) -> str:
        try:
            files[path] = read_text(_inside(root, path), path, MAX_BYTES)
        except InputError as error:
            raise at.error(str(error)) from None
        return files[path]

    plan_with(read_file, draft_submission(file, files, vars, only), github)
    return files


def draft_submission(
    file: str, files: Mapping[str, str], vars: Mapping[str, str], only: Sequence[str]
) -> Submission:
    """Enough of a submission to make a plan from, where none is going to be sent."""
    return Submission.model_construct(
        id="00000000", queue="", accept_by=0, file=file, files=dict(files), vars=dict(vars), only=tuple(only)
    )


def _inside(root: Path, path: str) -> Path:
    real_root, real = Path(os.path.realpath(root)), Path(os.path.realpath(root / path))
    if not real.is_relative_to(real_root):
        raise InputError(f"{quoted(path)} leads out of the repository, through a link.")
    if ".git" in (part.lower() for part in real.relative_to(real_root).parts):
        raise InputError(f"{quoted(path)} is inside .git, which may hold a token, and is never sent.")
    if not os.path.isfile(real):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise InputError(
            f"there is no file {quoted(path)}. Paths are relative to the repository's root, {root}."
        )
    return real
