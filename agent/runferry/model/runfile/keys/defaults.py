"""`defaults`: keys that every job gets, unless it has its own or they could have no effect on it."""

from collections.abc import Mapping
from dataclasses import replace

from runferry.model.common.globs import is_s3
from runferry.model.common.yaml import Items, Node, Scalar, Table
from runferry.model.runfile.keys.job import BODIES, JOB, why_no_effect
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import BOOLEAN, Section, listed_or_lines, only_keys

_OWN = ("name", "needs", "download", "workspace", "matrix", *BODIES)  # these make a job what it is
_NEVER_MERGED = ("credentials",)  # or one registry could get the password of another

DEFAULTS = Section(
    {name: key for name, key in JOB.keys.items() if name not in _OWN},
    hints={
        **JOB.hints,
        **dict.fromkeys(_OWN, "Each job has its own. To share it, use a YAML anchor."),
        "run": "Each job has its own. Write 'working-directory' directly under 'defaults'.",
    },
)


def with_defaults(job: Table, defaults: Table | None, scope: Scope) -> Table:
    """The job's keys, with the defaults that apply to it."""
    table = over_defaults(job, defaults, scope)
    names = list(table.entries)
    if "login-node" in names and not BOOLEAN.read(table.entries["login-node"], scope, "login-node"):
        names.remove("login-node")  # only when it is true does it take the effect from other keys
    if "workspace" in names and "target" in names and "target" not in job.entries:
        names.remove("target")  # it runs where the job that it continues does
    # Dropping one can leave another without effect: `entrypoint` needs `image`, which a manifest does not get.
    while unused := [name for name in names if name not in job.entries and why_no_effect(name, names)]:
        names = [name for name in names if name not in unused]
    return only_keys(table, names)


def over_defaults(job: Table, defaults: Table | None, scope: Scope) -> Table:
    """Its own keys over all the defaults. A key that it sets to null loses its default."""
    if defaults is None:
        return job
    entries, keys = dict(job.entries), {**defaults.keys, **job.keys}
    for name, default in defaults.entries.items():
        own = scope.resolve(job.entries[name]) if name in job.entries else None
        if own is None:
            entries[name] = _in_storage(default) if name == "artifacts" and "manifest" in keys else default
        elif isinstance(own, Scalar) and own.is_null:
            del entries[name]
        elif name not in _NEVER_MERGED:
            entries[name] = _merged(scope.resolve(default), own)
    return replace(job, entries=entries, keys={name: keys[name] for name in entries})


def _merged(default: Node | None, own: Node) -> Node:
    if not (isinstance(default, Table) and isinstance(own, Table)):
        return own
    merged: Mapping[str, Node] = {
        name: _merged(default.entries.get(name), node) for name, node in own.entries.items()
    }
    return replace(own, entries={**default.entries, **merged}, keys={**default.keys, **own.keys})


def _in_storage(globs: Node) -> Items:
    """A manifest has no workspace, so of the default `artifacts` only the s3:// prefixes apply to it."""
    kept = [glob for glob in listed_or_lines(globs) if not isinstance(glob, Scalar) or is_s3(glob.text)]
    return Items(globs.file, globs.line, kept)
