"""Puts users' text into GitHub's Markdown so that it stays text, notifies nobody, and fits."""

import html
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from runferry.results.tail import printable

MAX_BYTES = 65_535  # of a check's summary, of its text, and of an issue's body
ELLIPSIS = "…"

_SPECIAL = re.compile(
    r"""[\\`*\[\]<>&|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])   # an underscore inside a word means nothing
    | ^[-+=] | :(?=//) | (?<=www)\.""",
    re.VERBOSE,
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
# GitHub finds mentions and references after it has undone escapes, so they are broken invisibly.
_REFERENCE = re.compile(r"(@(?=\w)|#(?=\d)|\bGH-(?=\d))", re.IGNORECASE)
_ESCAPES_A_QUOTE = re.compile(r"<(?=[A-Za-z/!?])|\[(?=\^)")
_BACKTICKS = re.compile(r"`+")
_LONGEST_FENCE = 40


def size(markdown: str) -> int:
    return len(markdown.encode())


def cut(plain: str, limit: int) -> str:
    """The beginning of the text, in at most `limit` bytes."""
    data = plain.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    room = limit - size(ELLIPSIS)
    return data[:room].decode(errors="ignore") + ELLIPSIS if room >= 0 else ""


def last_lines(plain: str, limit: int) -> str:
    """The end of the text, in at most `limit` bytes. It starts at a line's start, if one is in reach."""
    data = plain.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    window = data[len(data) - max(limit, 0) - 1 :]
    return (window.partition(b"\n")[2] or window[1:]).decode(errors="ignore")


def one_line(plain: str, limit: int = 1000) -> str:
    return cut(" ".join(printable(plain).split()), limit)


def text(plain: str, limit: int = 1000) -> str:
    """Inline text, for a paragraph, a list item or a table cell. `limit` counts the bytes before escaping."""
    line = _REFERENCE.sub("\\1\u200b", one_line(plain, limit))
    return _LIST_NUMBER.sub(r"\1\\\2", _SPECIAL.sub(r"\\\g<0>", line))


def code(plain: str, limit: int = 1000) -> str:
    """An inline code span, which can be copied as it is. In a table use `text`: a bar would end the cell."""
    line = one_line(plain, limit)
    if "`" not in line:
        return f"`{line}`" if line else ""
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}"


def block(plain: str, limit: int = MAX_BYTES, keep_end: bool = False) -> str:
    """A fenced block of at most `limit` bytes, fences included. It must start a line, outside any list."""
    body = printable(plain).replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    body = body.replace("`" * _LONGEST_FENCE, "`" * (_LONGEST_FENCE - 1) + "\u200b`\u200b")
    fence = _fence(body, 3)
    room = limit - size(f"{fence}text\n\n{fence}")
    body = last_lines(body, room) if keep_end else cut(body, room)
    return f"{fence}text\n{body}\n{fence}" if body.strip() else ""


def quote_of(title: str, theirs: str) -> str:
    """A user's own Markdown, as a block quote under a title. `title` is Markdown already.

    Headings, tables and fences end with the quote. HTML and footnotes would not, so they are broken invisibly.
    """
    body = _ESCAPES_A_QUOTE.sub("\\g<0>\u200b", _REFERENCE.sub("\\1\u200b", printable(theirs)))
    lines = "".join(f"\n> {line}" for line in body.splitlines())
    return f"**{title}**\n{lines}" if body.strip() else ""


def folded(title: str, body: str) -> str:
    """`body` is Markdown already. `title` is plain text, since Markdown has no effect in its place."""
    label = html.escape(_REFERENCE.sub("\\1\u200b", one_line(title, 200)))
    return f"<details><summary>{label}</summary>\n\n{body}\n\n</details>" if body else ""


def link(label: str, url: str | None) -> str:
    """`label` is Markdown already. Without a web address, it stands alone."""
    if not url or not url.startswith(("https://", "http://")):
        return label
    return f"[{label}]({quote(url, safe='%/:?#&=+,;@!*~')})"


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already. No rows give no table."""
    lines = [row(cells) for cells in rows]
    return "\n".join([row(heads), row("---" for _ in heads), *lines]) if lines else ""


def leading(parts: Iterable[str], limit: int, gap: int = 2) -> list[str]:
    """As many of the first parts as fit into `limit` bytes, with `gap` bytes after each."""
    taken = []
    for part in parts:
        limit -= size(part) + gap
        if limit < 0:
            break
        taken.append(part)
    return taken


def document(sections: Iterable[str], limit: int = MAX_BYTES) -> str:
    """Join sections. One that does not fit is left out whole, since a cut could leave a fence open."""
    taken = []
    for section in sections:
        needed = size(section) + 2
        if section and needed <= limit:
            taken.append(section)
            limit -= needed
    return "\n\n".join(taken)


def _fence(content: str, shortest: int) -> str:
    longest = max(map(len, _BACKTICKS.findall(content)), default=0)
    return "`" * max(shortest, longest + 1)
