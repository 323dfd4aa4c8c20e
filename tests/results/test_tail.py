import random

import pytest

from runferry.results.tail import MAX_LINE_CHARS, LineBuffer, readable

PIECES = [
    b"\n",
    b"\r",
    b"\r\n",
    b"\x1b",
    b"\x1b[",
    b"\x1b]",
    b"31m",
    b"\x07",
    b"\0",
    b"\xff",
    b"\xe2\x80",
    b"a",
]
PIECES += [text.encode() for text in ("é", "\u2028", "\x85", "\x0c", " ", "😀")]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        (b"caf\xe9\n", "caf\ufffd\n"),
        (b"a\0b\tc\n", "ab\tc\n"),
        (b"\x1b[1;31mred\x1b[0m\x1b(B\n", "red\n"),
        (b"\x1b]8;;http://x\x07link\x1b]8;;\x1b\\\n", "link\n"),
        (b"\x1b]0;a title that never ends\nnext\n", "0;a title that never ends\nnext\n"),
        (b" 10%\r 50%\r100%\r    \r\nnext\r\n", "100%\nnext\n"),
        (b"step 1\rstep 2\r", "step 2"),
    ],
)
def test_shows_what_a_terminal_would(raw, shown):
    assert readable(raw) == shown


def test_keeps_one_line_for_each_line_feed_however_the_reads_fall():
    for seed in range(500):
        dice = random.Random(seed)
        data = b"".join(dice.choices(PIECES, k=60)) + b"\n"
        buffer, cut = LineBuffer(), dice.randrange(len(data))
        text = readable(buffer.feed(data[:cut])) + readable(buffer.feed(data[cut:]))
        assert text == readable(data), seed
        assert len(text.splitlines()) == data.count(b"\n"), seed


def test_a_line_of_100_mb_keeps_its_ends_in_bounded_memory():
    buffer = LineBuffer()
    buffer.feed(b"first")
    for _ in range(100):
        assert buffer.feed(b"x" * 1_000_000) == b""
    whole = buffer.feed(b"last\n")
    line = readable(whole)
    assert len(whole) < 200_000
    assert len(line) <= MAX_LINE_CHARS
    assert line.startswith("first")
    assert line.endswith("last\n")


def test_colour_can_be_kept_but_no_other_escape():
    raw = b"\x1b[2J\x1b]0;title\x07\x1b[1;31mred\x1b[0m\n\x1b[32m10%\r\x1b[32m99%\r\x1b[0m\n"
    assert readable(raw, keep_colour=True) == "\x1b[1;31mred\x1b[0m\n\x1b[32m99%\n"
