"""The first pass over `jobs`: which jobs there are, what they are called, and which need which.

It comes before their other keys are read, since those may look up the ids of other jobs.
"""

import graphlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from runferry.errors import InputError
from runferry.model.common.expressions import OPENING
from runferry.model.common.wording import Problems, quoted, suggestion
from runferry.model.common.yaml import Node, Scalar, Table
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


@dataclass(frozen=True)
class Outline:
    """One job of a definition."""

    definition: Definition
    combination: matrix.Combination
    scope: Scope
    name: str
    slug: str
    id: str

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
    return [
        Outline(*job, name, slug, naming.job_id(request_id, name))
        for job, name, slug in zip(found, names, naming.slugs(names), strict=True)
    ]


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
    needs = {job.key: job.definition.needs for job in jobs}
    needed: set[str] = set()
    unvisited = {job.key for job in chosen}
    while unvisited:
        new = set(needs.get(unvisited.pop(), ())) - needed
        needed |= new
        unvisited |= new
    return {job.id for job in chosen} | {job.id for job in jobs if job.key in needed}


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
            definitions.append(Definition(key, table, _needs(table, jobs, problems)))
    with problems:
        _refuse_cycles(definitions, jobs)
    return definitions


def _needs(job: Table, jobs: Table, problems: Problems) -> tuple[str, ...]:
    keys = []
    for node in listed_or_lines(job.entries["needs"]) if "needs" in job.entries else []:
        key = scalar_node(node, "needs").text
        if key in jobs.entries:
            keys.append(key)
        else:
            hint = suggestion(key, jobs.entries)
            problems.add(node.error(f"'needs' names {quoted(key)}, which is no job.{hint}"))
    return tuple(dict.fromkeys(keys))


def _refuse_cycles(definitions: list[Definition], jobs: Table) -> None:
    try:
        graphlib.TopologicalSorter({one.key.text: one.needs for one in definitions}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        shown = cycle if len(cycle) <= 10 else [*cycle[:8], "...", cycle[-1]]
        at = table_node(jobs.entries[cycle[0]], cycle[0]).keys["needs"]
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
