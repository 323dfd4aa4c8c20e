"""What a run file's value is read against: the names it can look up, the files it can name, a budget."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from runferry.model.common.expressions import OPENING, substitute, whole_expression
from runferry.model.common.wording import FatalInputError
from runferry.model.common.yaml import Items, Located, Node, Scalar, Table

MAX_PLAN_SIZE = 32 * 1024 * 1024
VALUE_SIZE = 100  # what any value counts for beside its text, so that the budget bounds time as well

FileReader = Callable[[str, Located], str]
"""Gives the text of a file in the repository. Errors point to the place that names it."""


class ExpansionLimit:
    """Counts the work of expanding a run file and stops it at a limit, since a small file can expand to a huge plan."""

    def __init__(self) -> None:
        self._left = MAX_PLAN_SIZE

    def spend(self, size: int, at: Located) -> None:
        self._left -= size
        if self._left < 0:
            raise FatalInputError(
                f"{at.where}: the jobs, with the files they name, expand past the limit of "
                f"{MAX_PLAN_SIZE >> 20} MiB. Split the run file, or make its matrix smaller."
            )


@dataclass(frozen=True, slots=True)
class Final(Scalar):
    """A matrix value. Its expressions have been looked up, and must not be looked up again."""


@dataclass(frozen=True)
class Scope:
    """The names that `${{ }}` can look up at one place of a run file, with the reader of files and the budget."""

    read_file: FileReader
    budget: ExpansionLimit
    values: Mapping[str, str]
    reasons: Mapping[str, str] = field(default_factory=dict)  # why a name has no value
    matrix: Mapping[str, Node | None] = field(default_factory=dict)  # None: only other jobs of it have that
    outputs: Mapping[str, str] = field(default_factory=dict)  # placeholders, which only some keys may look up

    def knowing(self, values: Mapping[str, str]) -> "Scope":
        return replace(self, values=ChainMap(values, self.values))  # type: ignore[arg-type]  # only read

    def text(self, scalar: Scalar) -> str:
        text = "" if scalar.is_null else scalar.text
        if OPENING in text and not isinstance(scalar, Final):
            text = substitute(text, self.values, scalar.where, self.reasons)
        self.budget.spend(VALUE_SIZE + len(text), scalar)
        return text

    def resolve(self, node: Node) -> Node | None:
        """Follow a lone `${{ matrix.X }}` to a list or mapping, or to None if this job has no X."""
        self.budget.spend(VALUE_SIZE, node)
        if self.matrix and type(node) is Scalar:
            found = self.matrix.get(whole_expression(node.text) or "", node)
            if not isinstance(found, Scalar):
                return found
        return node

    def looked_up(self, node: Node) -> Node:
        """A copy with no expression left in it. What an expression yields is text, never a number."""
        node = self.resolve(node) or node
        if isinstance(node, Table):
            self.budget.spend(sum(map(len, node.entries)), node)
            entries = {key: self.looked_up(value) for key, value in node.entries.items()}
            return Table(node.file, node.line, entries, node.keys)
        if isinstance(node, Items):
            return Items(node.file, node.line, [self.looked_up(item) for item in node.items])
        text = self.text(node)
        return Final(node.file, node.line, text, node.plain and (node.is_null or text == node.text))
