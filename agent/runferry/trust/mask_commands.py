"""Finds the lines `::add-mask::VALUE` in a job's output, with which it names a secret as it would in Actions."""

import re
from dataclasses import dataclass

from runferry.trust.masking import MASK

COMMAND = b"::add-mask::"
MAX_VALUE_BYTES = 64 * 1024

_MARGIN = rb"(?<![^\r\n])[ \t]*(?:\d+: +)?"  # `srun --label` puts the rank first
_LINE = re.compile(rb"(%s%s)([^\r\n]*)" % (_MARGIN, COMMAND))
_LAST_LINE = re.compile(_MARGIN + rb"(:[^\r\n]*)")
_ESCAPES = (("%0D", "\r"), ("%0A", "\n"), ("%25", "%"))


@dataclass(frozen=True)
class MaskCommands:
    """One read of a stream, with the values of its commands taken out."""

    output: bytes
    values: list[str]
    withheld: bytes  # a last line that is, or may become, a command. It goes before the stream's next read


def take_commands(data: bytes, is_last: bool = False) -> MaskCommands:
    withheld = b""
    last = _LAST_LINE.fullmatch(data, max(data.rfind(b"\n"), data.rfind(b"\r")) + 1)
    if last and not is_last and COMMAND.startswith(last[1][: len(COMMAND)]):
        data, withheld = data[: last.start(1)], last[1][: len(COMMAND) + MAX_VALUE_BYTES]
    if COMMAND not in data:  # far quicker than a regular expression
        return MaskCommands(data, [], withheld)
    values = [_unescaped(value[:MAX_VALUE_BYTES]) for _, value in _LINE.findall(data) if value.strip()]
    return MaskCommands(_LINE.sub(rb"\1" + MASK, data), values, withheld)


def _unescaped(value: bytes) -> str:
    text = value.decode(errors="replace")
    for escape, character in _ESCAPES:
        text = text.replace(escape, character)
    return text.strip()
