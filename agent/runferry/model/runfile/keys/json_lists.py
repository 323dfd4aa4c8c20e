"""Lets a var that holds a JSON list stand for the values of a matrix key."""

import json
import re

from runferry.model.common.expressions import look_up, whole_expression
from runferry.model.common.wording import quoted
from runferry.model.common.yaml import MAX_DEPTH, NOT_TEXT, Items, Node, Scalar, Table
from runferry.model.runfile.syntax.scope import VALUE_SIZE, Final, Scope

_FROM_JSON = re.compile(r"fromJSON\(\s*(.*?)\s*\)", re.IGNORECASE)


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
