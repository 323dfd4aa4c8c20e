"""The variables that a job gets, and the names that a run file may not take for its own."""

import re
from collections.abc import Mapping

from runferry.model.common.wording import quoted
from runferry.model.common.yaml import NOT_TEXT
from runferry.model.data.origin import PLACEHOLDERS
from runferry.model.runfile.syntax.shapes import BadValueError

MAX_VALUE_BYTES = 100 * 1024  # Linux starts no program with a variable of over 128 KiB

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_OURS = {"GITHUB_WORKSPACE", *(f"GITHUB_{name.upper()}" for name in PLACEHOLDERS)}
_READ_ONLY_IN_BASH = {"BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"}
_SLURM_IDENTITY = re.compile(r"SBATCH_.*|SLURM_(JOB_?ID|CONF|PROCID|NODEID|LOCALID|(JOB_)?NODELIST)")
_STEERS_PROGRAMS = re.compile(r"PATH|HOME|USER|SHELL|IFS|BASH_ENV|PS4|CI|LD_.*|SLURM_.*")


def env_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BadValueError("must be a variable's name (letters, digits and _, with no digit first)")
    if name.startswith("RUNFERRY_") or name in _OURS:
        raise BadValueError(
            "must not be a name that runferry sets itself (choose another, or export it in the job's commands)"
        )
    if name in _READ_ONLY_IN_BASH or _SLURM_IDENTITY.fullmatch(name):
        raise BadValueError("must not be a name that belongs to bash or Slurm")
    return name


def passed_name(name: str) -> str:
    """Check the name of a var or secret. These come from outside and become variables, so fewer names are allowed."""
    if _STEERS_PROGRAMS.fullmatch(env_name(name)):
        raise BadValueError(
            "must not be a name that changes how programs start (to set that variable, use a job's 'env')"
        )
    return name


def env_value(value: str) -> str:
    if NOT_TEXT.search(value):
        raise BadValueError("must be UTF-8 text without a NUL character")
    if len(value.encode()) > MAX_VALUE_BYTES:
        raise BadValueError(f"is longer than the limit of {MAX_VALUE_BYTES // 1024} KiB")
    return value


def matrix_variable(name: str) -> str:
    """`matrix.cuda-version` is MATRIX_CUDA_VERSION."""
    return re.sub("[^A-Z0-9]", "_", name.upper())


def request_environment(variables: Mapping[str, str], github: Mapping[str, str]) -> dict[str, str]:
    return {"CI": "true", **{f"GITHUB_{name.upper()}": value for name, value in github.items()}, **variables}


def refuse_clashes(own: Mapping[str, str], secrets: tuple[str, ...], matrix: Mapping[str, str]) -> None:
    """Refuse a variable that would get two values, since one of them would be lost without a word."""
    for name in matrix:
        if name in own or name in secrets:
            raise BadValueError(f"sets {quoted(name)}, which its matrix sets too")
    for name in secrets:
        if name in own:
            raise BadValueError(f"has {quoted(name)} both as a secret and as a var or under 'env'")
