"""Expands a matrix as GitHub Actions does: the product of its keys, less `exclude`, with `include` after."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from runferry.model.common.expressions import look_up, whole_expression
from runferry.model.common.wording import quoted, suggestion
from runferry.model.common.yaml import MAX_DEPTH, NOT_TEXT, Items, Node, Scalar, Table, to_data
from runferry.model.runfile.keys.environment import env_value, matrix_variable
from runferry.model.runfile.syntax.scope import VALUE_SIZE, Final, Scope
from runferry.model.runfile.syntax.shapes import AN_EXPRESSION, BadValueError, listed, table_node

MAX_JOBS = 1000
MAX_PRODUCT = 20_000  # before `exclude`
TOO_MANY_JOBS = f"the limit is {MAX_JOBS:,} jobs a request."

_FILTERS = {"anyOf": [{"type": "object"}, {"type": "array", "items": {"type": "object"}}, AN_EXPRESSION]}
MATRIX_SCHEMA = {
    "type": "object",
    "minProperties": 1,
    "properties": {"include": _FILTERS, "exclude": _FILTERS},
}
_FROM_JSON = re.compile(r"fromJSON\(\s*(.*?)\s*\)", re.IGNORECASE)


@dataclass(frozen=True)
class Combination:
    """The matrix values of one job."""

    values: dict[str, Node]
    shown: tuple[str, ...]  # the keys whose values go into the job's name: not those that `include` added

    def label(self) -> str:
        leaves = (leaf for key in self.shown for leaf in _walk(self.values[key]))
        return ", ".join(leaf.text for leaf in leaves if isinstance(leaf, Scalar) and leaf.text)

    def lookups(self) -> dict[str, Node]:
        """By the names that expressions use: `matrix.gpu`, and `matrix.gpu.count` inside a mapping."""
        return dict(_dotted("matrix", self.values))


NO_MATRIX = Combination({}, ())


def expand(node: Node, scope: Scope) -> list[Combination]:
    typed = table_node(node, "matrix")
    typed = replace(typed, entries={key: list_in_var(value, scope) for key, value in typed.entries.items()})
    table = table_node(scope.looked_up(typed), "matrix")
    axes = {key: listed(value) for key, value in table.entries.items() if key not in ("include", "exclude")}
    for key in axes:
        _check_key(table, key)
        if not axes[key] or _is_null(table.entries[key]):
            raise table.keys[key].error(f"the matrix key {quoted(key)} has no values.")
    originals = _product(table, axes, scope)
    combinations = _include(originals, tuple(axes), _filters(table, "include"), scope)
    if not combinations:
        raise table.error("the matrix has no combination left, so the job would never run.")
    if len(combinations) > MAX_JOBS:
        raise table.error(f"the matrix makes {len(combinations):,} jobs; {TOO_MANY_JOBS}")
    for combination in combinations:
        scope.budget.spend(sum(map(_size, combination.values.values())), table)
    return combinations


def scopes(combinations: list[Combination], scope: Scope) -> Iterator[Scope]:
    """A scope for each combination. As in Actions, a name that only other combinations have is empty."""
    lookups = [combination.lookups() for combination in combinations]
    every_name = {name: node for one in lookups for name, node in one.items()}
    for own in lookups:
        for node in every_name.values():
            scope.budget.spend(VALUE_SIZE, node)
        nodes = dict.fromkeys(every_name) | own
        nested = {name for name, node in nodes.items() if isinstance(node, Table | Items)}
        texts = {name: node.text if isinstance(node, Scalar) else "" for name, node in nodes.items()}
        known = scope.knowing({name: text for name, text in texts.items() if name not in nested})
        reasons = dict.fromkeys(nested, "is a list or mapping, so it cannot be put into text.")
        yield replace(known, matrix=nodes, reasons=reasons)


def variables(nodes: Mapping[str, Node | None]) -> dict[str, str]:
    """MATRIX_<KEY> for each of a job's values. Lists and mappings are JSON."""
    result: dict[str, str] = {}
    for name, node in nodes.items():
        if node is None:
            continue
        variable = matrix_variable(name)
        if variable in result:
            raise node.error(f"two keys of the matrix would both be the variable {quoted(variable)}.")
        try:
            text = node.text if isinstance(node, Scalar) else json.dumps(to_data(node), ensure_ascii=False)
            result[variable] = env_value(text)
        except BadValueError as problem:
            raise node.error(f"{quoted(name)} {problem}.") from None
    return result


def _product(table: Table, axes: dict[str, list[Node]], scope: Scope) -> list[dict[str, Node]]:
    excludes = _filters(table, "exclude")
    for exclude in excludes:
        for key in exclude.entries:
            if key not in axes:
                message = f"'exclude' names {quoted(key)}, which is not a key of the matrix."
                raise exclude.keys[key].error(message + suggestion(key, axes))
    size = math.prod(map(len, axes.values()))
    if size > (MAX_PRODUCT if excludes else MAX_JOBS):
        count = f"{size:,}" if size < 10**12 else "over a trillion"
        before = f" before 'exclude', where at most {MAX_PRODUCT:,} are allowed" if excludes else ""
        raise table.error(f"the matrix makes {count} jobs{before}; {TOO_MANY_JOBS}")
    return list(_not_excluded(table, axes, excludes, scope))


def _not_excluded(
    table: Table, axes: dict[str, list[Node]], excludes: list[Table], scope: Scope
) -> Iterator[dict[str, Node]]:
    """Compare each value with each exclude once, since a product is far larger than its axes.

    A value gets one bit for each exclude that it fits. A combination is excluded if all its values share a bit.
    """

    def bits(key: str, value: Node) -> int:
        wanted = [exclude.entries.get(key) for exclude in excludes]
        scope.budget.spend(sum(1 if one is None else _cost_of_comparing(one) for one in wanted), value)
        return sum(1 << place for place, one in enumerate(wanted) if one is None or _fits(one, value))

    marked = [[(value, bits(key, value)) for value in values] for key, values in axes.items()]
    scope.budget.spend(math.prod(map(len, marked)) * len(axes), table)
    for pairs in itertools.product(*marked):
        if not reduce(and_, (fitting for _, fitting in pairs), -1):
            yield {key: value for key, (value, _) in zip(axes, pairs, strict=True)}


def _include(
    originals: list[dict[str, Node]], axes: tuple[str, ...], includes: list[Table], scope: Scope
) -> list[Combination]:
    """An entry extends every original whose own values it agrees with. If there is none, it is a new job."""
    added = []
    for include in includes:
        scope.budget.spend(len(originals) * _cost_of_comparing(include), include)
        wanted = {key: value for key, value in include.entries.items() if key in axes}
        extra = {key: value for key, value in include.entries.items() if key not in wanted}
        matches = [original for original in originals if _all_fit(wanted, original)]
        for original in matches:
            original.update(extra)
        if not matches:
            added.append(Combination(wanted | extra, (*wanted, *extra)))
    return [Combination(original, axes) for original in originals] + added


def _filters(matrix: Table, key: str) -> list[Table]:
    filters = [table_node(node, key) for node in listed(matrix.entries[key])] if key in matrix.entries else []
    for one in filters:
        if not one.entries:
            raise one.error(f"an entry of '{key}' is empty.")
        for name in one.entries:
            _check_key(one, name)
    return filters


def _check_key(table: Table, key: str) -> None:
    if not re.fullmatch(r"[\w-]{1,64}", key, re.ASCII):
        raise table.keys[key].error(
            f"the matrix key {quoted(key)} must be up to 64 letters, digits, _ and -."
        )


def _all_fit(wanted: Mapping[str, Node], found: Mapping[str, Node]) -> bool:
    return all(key in found and _fits(value, found[key]) for key, value in wanted.items())


def _fits(wanted: Node, found: Node) -> bool:
    """Like Actions, this needs only what `wanted` spells out to agree, and ignores case."""
    if isinstance(wanted, Table):
        return isinstance(found, Table) and _all_fit(wanted.entries, found.entries)
    if isinstance(wanted, Items):
        is_long_enough = isinstance(found, Items) and len(found.items) >= len(wanted.items)
        return is_long_enough and all(map(_fits, wanted.items, listed(found)))
    if not isinstance(found, Scalar) or len(wanted.text) != len(found.text):
        return False
    return wanted.text.lower() == found.text.lower()


def _cost_of_comparing(entry: Node) -> int:
    """In the budget's units. Comparing a value is several times quicker than putting it into a job."""
    return _size(entry) // 8


def _is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_null


def _walk(node: Node) -> Iterator[Node]:
    yield node
    if not isinstance(node, Scalar):
        for child in node.entries.values() if isinstance(node, Table) else node.items:
            yield from _walk(child)


def _size(node: Node) -> int:
    """Each level of a mapping is a variable of its own, which repeats all that is below it."""
    if isinstance(node, Scalar):
        return VALUE_SIZE + len(node.text)
    if isinstance(node, Items):
        return VALUE_SIZE + sum(map(_size, node.items))
    return VALUE_SIZE + 2 * sum(len(key) + _size(value) for key, value in node.entries.items())


def _dotted(prefix: str, entries: Mapping[str, Node]) -> Iterator[tuple[str, Node]]:
    for key, node in entries.items():
        yield f"{prefix}.{key}", node
        if isinstance(node, Table):
            yield from _dotted(f"{prefix}.{key}", node.entries)


class _Number(str):
    """A JSON number as it was spelt, so that 3.10 stays 3.10."""


def list_in_var(node: Node, scope: Scope) -> Node:
    """The list that `${{ vars.X }}` or `${{ fromJSON(vars.X) }}` stands for. Any other node is returned as it is."""
    expression = (whole_expression(node.text) or "") if isinstance(node, Scalar) else ""
    call = _FROM_JSON.fullmatch(expression)
    name = call[1] if call else expression
    if not name.startswith("vars."):
        return node
    text = look_up(name, scope.values, node.where).strip()
    if not (call or text.startswith("[")):
        return node
    try:
        data = json.loads(text, parse_int=_Number, parse_float=_Number, parse_constant=_Number)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, list):
        raise node.error(f'{name} must hold a JSON list such as ["a", "b"], but is {quoted(text)}.')
    return _node(data, node, scope, 1)


def _node(data: object, at: Node, scope: Scope, depth: int) -> Node:
    scope.budget.spend(VALUE_SIZE, at)
    if depth > MAX_DEPTH:
        raise at.error(f"the var's JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(data, list):
        return Items(at.file, at.line, [_node(item, at, scope, depth + 1) for item in data])
    if isinstance(data, dict):
        entries = {key: _node(value, at, scope, depth + 1) for key, value in data.items()}
        return Table(at.file, at.line, entries, {key: _scalar(key, at) for key in data})
    return _scalar(data, at)


def _scalar(data: object, at: Node) -> Final:
    text = str(data) if isinstance(data, str) else json.dumps(data)
    if NOT_TEXT.search(text):
        raise at.error(
            "an escape in the var's JSON stands for NUL or half a surrogate pair, which is not text."
        )
    return Final(at.file, at.line, text, plain=type(data) is not str)
