"""The first pass over `jobs`: which jobs there are, what they are called, and which need which.

It comes before their other keys are read, since those may look up the ids of other jobs.
"""

import graphlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from runferry.errors import InputError
from runferry.model.common.expressions import OPENING
from runferry.model.common.wording import Problems, quoted, suggestion
from runferry.model.common.yaml import Node, Scalar, Table, to_data
from runferry.model.runfile import naming
from runferry.model.runfile.keys import matrix
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import LINE, listed_or_lines, scalar_node, table_node

KEY = re.compile(r"\w[\w-]{0,99}")


@dataclass(frozen=True)
class Definition:
    """What stands under one key of `jobs`."""

    key: Scalar
    table: Table
    needs: tuple[str, ...]
    workspace: str | None  # a key, which is among `needs`


@dataclass(frozen=True)
class Outline:
    """One job of a definition."""

    definition: Definition
    combination: matrix.Combination
    scope: Scope
    name: str
    slug: str
    id: str
    continues: str | None = None  # the name of the job in whose workspace it runs

    @property
    def key(self) -> str:
        return self.definition.key.text


def outline_jobs(node: Node, scope: Scope, request_id: str, problems: Problems) -> list[Outline]:
    """A job with an error here is left out of the result, so that the others can still be checked."""
    found: list[tuple[Definition, matrix.Combination, Scope]] = []
    wanted_names: list[str] = []
    for definition in _definitions(table_node(node, "jobs"), problems):
        with problems:
            jobs = _expand(definition, scope)
            wanted_names += [_name(*job) for job in jobs]
            found += jobs
        if len(found) > matrix.MAX_JOBS:
            raise definition.key.error(f"this makes {len(found):,} jobs so far; {matrix.TOO_MANY_JOBS}")
    names = naming.unique_names(wanted_names)
    outlines = [
        Outline(*job, name, slug, naming.job_id(request_id, name))
        for job, name, slug in zip(found, names, naming.slugs(names), strict=True)
    ]
    return list(_paired(outlines, problems))


def _paired(jobs: list[Outline], problems: Problems) -> Iterator[Outline]:
    """A job continues the one job of its `workspace` whose matrix values agree with its own."""
    groups: defaultdict[str | None, dict[str, dict[str, object]]] = defaultdict(dict)
    for job in jobs:
        groups[job.key][job.name] = {key: to_data(node) for key, node in job.combination.values.items()}
    for job in jobs:
        own, others = groups[job.key][job.name], groups[job.definition.workspace]
        names = [
            name for name, values in others.items() if all(own.get(k, v) == v for k, v in values.items())
        ]
        if others and len(names) != 1:
            found = f"both {quoted(names[0])} and {quoted(names[1])} do" if names else "none does"
            problems.add(
                job.definition.table.keys["workspace"].error(
                    f"the job {quoted(job.name)} needs exactly one job of {quoted(job.definition.workspace or '')} "
                    f"whose matrix values agree with its own, but {found}."
                )
            )
        yield replace(job, continues=names[0] if names else None)


def select(jobs: list[Outline], only: Sequence[str]) -> set[str]:
    """The ids of the jobs that `--only` names by key, name or slug, and of all that they need."""
    if not only:
        return {job.id for job in jobs}
    by_word: dict[str, list[Outline]] = {}
    for job in jobs:
        for word in dict.fromkeys((job.key, job.name, job.slug)):
            by_word.setdefault(word, []).append(job)
    chosen: list[Outline] = []
    for word in dict.fromkeys(only):
        if word not in by_word:
            file = jobs[0].definition.key.file
            raise InputError(
                f"{file}: --only names {quoted(word)}, which is no job.{suggestion(word, by_word)}"
            )
        chosen += by_word[word]
    by_name = {job.name: job for job in jobs}
    names, keys = {job.name for job in chosen}, set[str]()
    for job in chosen:  # grows as it goes
        new = set(job.definition.needs) - {job.definition.workspace} - keys
        keys |= new
        needed = {each.name for each in jobs if each.key in new} if new else set()
        needed = (needed | {job.continues or job.name}) - names
        names |= needed
        chosen += (by_name[name] for name in needed)
    return {job.id for job in chosen}


def _definitions(jobs: Table, problems: Problems) -> list[Definition]:
    if not jobs.entries:
        raise jobs.error("'jobs' is empty.")
    if len(jobs.entries) > matrix.MAX_JOBS:
        raise jobs.error(f"there are {len(jobs.entries):,} jobs; {matrix.TOO_MANY_JOBS}")
    definitions = []
    for name, key in jobs.keys.items():
        with problems:
            if not KEY.fullmatch(name):
                raise key.error(
                    f"the job key {quoted(name)} must be up to 100 letters, digits, _ and -. "
                    "For any other name, give the job a 'name'."
                )
            table = table_node(jobs.entries[name], name)
            needs, workspace = (_keys(table, each, jobs, problems) for each in ("needs", "workspace"))
            if len(workspace) > 1:
                raise table.keys["workspace"].error("'workspace' takes the key of one job.")
            definitions.append(Definition(key, table, tuple(needs | workspace), next(iter(workspace), None)))
    with problems:
        _refuse_cycles(definitions, jobs)
    return definitions


def _keys(job: Table, name: str, jobs: Table, problems: Problems) -> dict[str, None]:
    keys = []
    for node in listed_or_lines(job.entries[name]) if name in job.entries else []:
        key = scalar_node(node, name).text
        if key in jobs.entries:
            keys.append(key)
        else:
            hint = suggestion(key, jobs.entries)
            problems.add(node.error(f"'{name}' names {quoted(key)}, which is no job.{hint}"))
    return dict.fromkeys(keys)


def _refuse_cycles(definitions: list[Definition], jobs: Table) -> None:
    try:
        graphlib.TopologicalSorter({one.key.text: one.needs for one in definitions}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        shown = cycle if len(cycle) <= 10 else [*cycle[:8], "...", cycle[-1]]
        keys = table_node(jobs.entries[cycle[0]], cycle[0]).keys
        at = keys.get("needs") or keys["workspace"]
        raise at.error(
            f"'needs' forms a cycle, so none of these can start: {' needs '.join(shown)}."
        ) from None


def _expand(definition: Definition, scope: Scope) -> list[tuple[Definition, matrix.Combination, Scope]]:
    node = definition.table.entries.get("matrix")
    if node is None:
        return [(definition, matrix.NO_MATRIX, scope)]
    combinations = matrix.expand(node, scope)
    scopes = matrix.scopes(combinations, scope)
    return [(definition, one, own) for one, own in zip(combinations, scopes, strict=True)]


def _name(definition: Definition, combination: matrix.Combination, scope: Scope) -> str:
    """As in Actions, the matrix values are added unless the name looks some up itself."""
    name = definition.key.text
    if node := definition.table.entries.get("name"):
        name = LINE.read(node, scope, "name")
        typed = scalar_node(node, "name").text
        if OPENING in typed and "matrix." in typed:
            return name
    label = combination.label()
    return f"{name} ({label})" if label else name
