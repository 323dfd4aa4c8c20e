"""`${{ name }}` in a string. Names are looked up, never evaluated, and what they yield is not read again."""

import re
from collections.abc import Mapping

from runferry.errors import InputError
from runferry.model.common.from_actions import advice_for_lookup
from runferry.model.common.wording import quoted, suggestion

OPENING = "${{"
DATE = "${{ date }}"
MAX_RESULT = 1024 * 1024

EXPRESSION = re.compile(r"\$\{\{(.*?)(\}\}|\Z)", re.DOTALL)
NAME = re.compile(r"[A-Za-z_][\w-]*(\.[\w-]+)*", re.ASCII)
_ESCAPED_OPENING = f"'{OPENING}'"
_ADVICE = {
    "vars": "Give it a default under 'vars', or pass it with --var.",
    "needs": "A job that is listed under 'needs' has needs.KEY.id, and in 'env', 'args', 'image', 'replace', "
    "'set' and 'if' also needs.KEY.outputs.NAME.",
    "date": "It can be used in publish's 'folder' and promote's 'tags'.",
}


def substitute(text: str, values: Mapping[str, str], where: str, reasons: Mapping[str, str] = {}) -> str:
    """Put in the value of each expression. `reasons` says why a name that one might expect has none."""
    if OPENING not in text:
        return text
    size = len(text)

    def value_of(match: re.Match[str]) -> str:
        nonlocal size
        if not match[2]:
            raise InputError(f"{where}: {quoted(match[0])} lacks its closing '}}}}'.")
        value = look_up(match[1].strip(), values, where, reasons)
        size += len(value)
        if size > MAX_RESULT:
            raise InputError(f"{where}: with its expressions, this value is past the limit of 1 MiB.")
        return value

    return EXPRESSION.sub(value_of, text)


def look_up(name: str, values: Mapping[str, str], where: str, reasons: Mapping[str, str] = {}) -> str:
    if name in values:
        return values[name]
    if name == _ESCAPED_OPENING:
        return OPENING
    if not NAME.fullmatch(name):
        raise InputError(
            f"{where}: {quoted(name)} is not a name such as vars.IMAGE. Expressions are looked up, not "
            "evaluated: work the value out in the workflow, and pass it as a var."
        )
    if name in reasons:
        raise InputError(f"{where}: {quoted(name)} {reasons[name]}")
    if instead := advice_for_lookup(name):
        raise InputError(f"{where}: {quoted(name)} has no value here. {instead}")
    context = name.partition(".")[0]
    kin = [known for known in values if known.startswith(context + ".")]
    advice = f" {_ADVICE[context]}" if context in _ADVICE else ""
    nearest = suggestion(name, kin or ([] if advice else values))
    raise InputError(f"{where}: {quoted(name)} has no value here.{nearest}{advice}")


def whole_expression(text: str) -> str | None:
    """What stands between the braces, if the text is one expression and nothing else."""
    match = EXPRESSION.match(text)
    return match[1].strip() if match and match[2] and match.end() == len(text) else None
