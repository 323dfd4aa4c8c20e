"""The forms that a run file's values take. Each one reads a node and describes itself in JSON Schema,
so the parser and the schema for editors cannot drift apart.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from runferry.model.common.wording import Problems, quoted, suggestion
from runferry.model.common.yaml import Items, Node, Scalar, Table
from runferry.model.runfile.syntax.scope import Scope

T = TypeVar("T", covariant=True)
U = TypeVar("U")
Schema = dict[str, Any]

ANY_SCALAR: Schema = {"type": ["string", "number", "boolean"]}
AN_EXPRESSION: Schema = {"type": "string", "pattern": r"\$\{\{"}
CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
MAX_LINE = 4096


@dataclass(frozen=True)
class Shape(Generic[T]):
    """One form of value: how to read it, and its JSON Schema."""

    read: Callable[[Node, Scope, str], T]  # the last argument is the key's name, for messages
    schema: Schema


class BadValueError(Exception):
    """What is wrong with a value. The message follows the key's name in a sentence, as "must be a number" does."""


_ONE_VALUE_HINTS = {
    "run": "Write `run: |`, and below it one command on each line.",
    "secrets": "List only names here. The workflow sends the values with the action's `secrets` input.",
}


def scalar_node(node: Node, key: str) -> Scalar:
    if not isinstance(node, Scalar):
        found = "list" if isinstance(node, Items) else "mapping"
        hint = _ONE_VALUE_HINTS.get(key, "If that is text, quote it.")
        raise node.error(f"{quoted(key)} takes a single value, not a {found}. {hint}")
    return node


def table_node(node: Node, key: str) -> Table:
    if not isinstance(node, Table):
        found = quoted(node.text) if isinstance(node, Scalar) else "a list"
        raise node.error(f"{quoted(key)} takes a mapping of 'key: value' lines, not {found}.")
    return node


def only_keys(table: Table, names: list[str]) -> Table:
    entries = {name: table.entries[name] for name in names}
    return replace(table, entries=entries, keys={name: table.keys[name] for name in names})


def listed(node: Node) -> list[Node]:
    """A list may be written as its one item."""
    return node.items if isinstance(node, Items) else [node]


def listed_or_lines(node: Node) -> list[Node]:
    """A list may also be written as a block of lines, as in the inputs of an action."""
    if type(node) is not Scalar or "\n" not in node.text:
        return listed(node)
    lines = enumerate(node.text.split("\n"), start=node.line)
    return [replace(node, line=number, text=line.strip()) for number, line in lines if line.strip()]


def one_line(parse: Callable[[str], U], schema: Schema = ANY_SCALAR) -> Shape[U]:
    """A value on one line that is not empty. `parse` gets it with its expressions looked up."""

    def read(node: Node, scope: Scope, key: str) -> U:
        text = scope.text(scalar_node(node, key)).strip()
        if not text:
            raise node.error(f"{quoted(key)} is empty. Give it a value, or leave it out.")
        try:
            if CONTROL_CHARACTER.search(text) or len(text) > MAX_LINE:
                raise BadValueError(f"must be one line of at most {MAX_LINE} printable characters")
            return parse(text)
        except BadValueError as problem:
            raise node.error(f"{quoted(key)} {problem}, but is {quoted(text)}.") from None

    return Shape(read, schema)


def matching(pattern: str, expected: str, schema: Schema = ANY_SCALAR) -> Shape[str]:
    compiled = re.compile(pattern, re.ASCII)

    def parse(text: str) -> str:
        if not compiled.fullmatch(text):
            raise BadValueError(f"must be {expected}")
        return text

    return one_line(parse, schema)


def up_to(characters: int) -> Shape[str]:
    return matching(f".{{1,{characters}}}", f"at most {characters} characters long")


def or_expression(schema: Schema) -> Schema:
    return {"anyOf": [schema, AN_EXPRESSION]}


def choice(*words: str) -> Shape[str]:
    expected = f"{', '.join(words[:-1])} or {words[-1]}"
    return matching("|".join(words), expected, or_expression({"enum": list(words)}))


def whole_number(least: int, most: int = 1_000_000) -> Shape[int]:
    def parse(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,18}", text) and least <= int(text) <= most):
            raise BadValueError(f"must be a whole number from {least} to {most:,}")
        return int(text)

    return one_line(parse, or_expression({"type": "integer", "minimum": least, "maximum": most}))


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise BadValueError("must be true or false")
    return text.lower() == "true"


BOOLEAN = one_line(_boolean, or_expression({"type": "boolean"}))
LINE = one_line(str)
TEXT = Shape(
    lambda node, scope, key: scope.text(scalar_node(node, key)),
    {"type": ["string", "number", "boolean", "null"]},
)


def many(item: Shape[U], *, may_be_empty: bool = True) -> Shape[tuple[U, ...]]:
    items_of = listed if item is TEXT else listed_or_lines  # one text may have several lines

    def read(node: Node, scope: Scope, key: str) -> tuple[U, ...]:
        values, problems = [], Problems()
        for one in filter(None, map(scope.resolve, items_of(node))):
            with problems:
                values.append(item.read(one, scope, key))
        problems.raise_any()
        if not (values or may_be_empty):
            raise node.error(f"{quoted(key)} needs at least one item.")
        return tuple(values)

    array = {"type": "array", "items": item.schema} | ({} if may_be_empty else {"minItems": 1})
    return Shape(read, {"anyOf": [item.schema, array]})


def named(
    value: Shape[U], check_name: Callable[[str], object], *, is_text: bool = False
) -> Shape[dict[str, U]]:
    """A mapping whose keys the user chooses. `check_name` raises BadValueError.

    An entry for which this job has no matrix value is empty if it is text, and is otherwise left out.
    """

    def read(node: Node, scope: Scope, key: str) -> dict[str, U]:
        table = table_node(node, key)
        values, problems = {}, Problems()
        for name, entry in table.entries.items():
            scope.budget.spend(len(name), entry)
            try:
                check_name(name)
            except BadValueError as problem:
                problems.add(table.keys[name].error(f"{quoted(name)} under {quoted(key)} {problem}."))
            if (resolved := scope.resolve(entry)) or is_text:
                with problems:
                    values[name] = value.read(resolved or entry, scope, name)
        problems.raise_any()
        return values

    return Shape(read, or_expression({"type": "object", "additionalProperties": value.schema}))


def mapping_or(short: Shape[U], full: Shape[U]) -> Shape[U]:
    """A mapping that also has a short form."""

    def read(node: Node, scope: Scope, key: str) -> U:
        return (full if isinstance(node, Table) else short).read(node, scope, key)

    return Shape(read, {"anyOf": [short.schema, full.schema]})


def converted(shape: Shape[Any], convert: Callable[[Any], U]) -> Shape[U]:
    def read(node: Node, scope: Scope, key: str) -> U:
        value = shape.read(node, scope, key)
        try:
            return convert(value)
        except BadValueError as problem:
            raise node.error(f"{quoted(key)} {problem}.") from None

    return Shape(read, shape.schema)


def read_elsewhere(schema: Schema) -> Shape[Node]:
    """For a key that is needed before the others, and so is read by the planner itself."""
    return Shape(lambda node, scope, key: node, schema)


@dataclass(frozen=True)
class Key:
    """One key of a `Section`: the form of its value, and its description for editors and the manual."""

    shape: Shape[Any]
    description: str
    required: bool = False
    field: str = ""  # in the result; default: the key with _ for -


@dataclass(frozen=True)
class Section:
    """A mapping with known keys."""

    keys: Mapping[str, Key]
    hints: Mapping[str, str] = field(default_factory=dict)  # for keys that people bring from elsewhere

    def check_keys(self, node: Node, owner: str) -> Table:
        table, problems = table_node(node, owner), Problems()
        for name, key in table.keys.items():
            if name not in self.keys:
                hint = f" {self.hints[name]}" if name in self.hints else suggestion(name, self.keys)
                problems.add(key.error(f"unknown key {quoted(name)} in {quoted(owner)}.{hint}"))
        problems.raise_any()  # A key that is missing may be one of these, misspelt.
        for name, known in self.keys.items():
            if known.required and name not in table.keys:
                problems.add(table.error(f"{quoted(owner)} needs the key '{name}'. {known.description}"))
        problems.raise_any()
        return table

    def known(self, table: Table) -> Table:
        """The table without its unknown keys, to look for errors in the rest."""
        return only_keys(table, [name for name in table.keys if name in self.keys])

    def read(self, node: Node, scope: Scope, owner: str) -> dict[str, Any]:
        table, fields, problems = table_node(node, owner), {}, Problems()
        with problems:
            self.check_keys(table, owner)
        for name, entry in self.known(table).entries.items():
            key = self.keys[name]
            value = scope.resolve(entry)
            if value or key.required:
                with problems:
                    fields[key.field or name.replace("-", "_")] = key.shape.read(value or entry, scope, name)
        problems.raise_any()
        return fields

    @property
    def schema(self) -> Schema:
        properties = {name: {"description": k.description} | k.shape.schema for name, k in self.keys.items()}
        required = [name for name, key in self.keys.items() if key.required]
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        return schema | ({"required": required} if required else {})


def section(build: Callable[..., U], keys: Mapping[str, Key]) -> Shape[U]:
    """A mapping with known keys, which become the arguments of `build`."""
    known = Section(keys)
    return converted(Shape(known.read, known.schema), lambda fields: build(**fields))


def switch_or_section(build: Callable[..., U], keys: Mapping[str, Key]) -> Shape[U | None]:
    """A section that may also be `true`, for all its defaults, or `false`, for None."""
    return mapping_or(converted(BOOLEAN, lambda wanted: build() if wanted else None), section(build, keys))
