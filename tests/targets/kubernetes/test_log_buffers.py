"""The pure parts of following a log: resuming a stream, and holding lines until the daemon has stored them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runferry.targets.interface import LOG_END_BYTES, Site
from runferry.targets.kubernetes.logs import buffer, streams
from runferry.targets.kubernetes.logs.buffer import OVERFLOW, LogBuffer
from runferry.targets.kubernetes.logs.streams import GAP, LogLines


def stamped(tenths, text):
    return b"2026-01-01T00:00:%02d.%d00000000Z %s\n" % (*divmod(tenths, 10), text)


def served(lines, query):
    since = query.get("sinceTime", "").rstrip("Z").encode()
    return b"".join(line for line in lines if line >= since)


# Steps back in time too, as between stdout and stderr.
LINES = st.lists(
    st.tuples(st.integers(-2, 12), st.binary(max_size=90).map(lambda b: b.replace(b"\n", b"\r"))), max_size=20
)


@settings(deadline=None, max_examples=100)
@given(LINES, st.lists(st.integers(0, 400), max_size=6), st.integers(1, 80))
def test_however_a_stream_breaks_no_byte_is_lost_or_doubled(entries, cuts, chunk_size):
    lines, latest = [], 5
    for step, text in entries:
        lines.append(stamped(latest + step, text))
        latest += max(step, 0)
    got, position = b"", ("", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "LONGEST_HELD", 40)
        for cut in (*cuts, None):
            reader = LogLines(*position)
            data = served(lines, reader.rewind())[:cut]
            got += b"".join(reader.feed(data[at : at + chunk_size]) for at in range(0, len(data), chunk_size))
            position = reader.position
    assert got == b"".join(text + b"\n" for _, text in entries)


def test_a_progress_bar_does_not_wait_for_its_newline():
    assert LogLines().feed(stamped(1, b"1%\r2%\r3")[:-1]) == b"1%\r2%\r"


def test_lines_that_were_rotated_away_leave_a_mark():
    reader = LogLines()
    assert reader.feed(stamped(1, b"one")) == b"one\n"
    reader.rewind()
    assert reader.feed(stamped(30, b"nine") + stamped(31, b"ten")) == GAP + b"nine\nten\n"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (stamped(1, b"no newline")[:-1], b"no newline\n"),
        (b"failed to create fsnotify watcher: too many", b""),
        (b"", b""),
    ],
)
def test_the_end_of_a_stream(data, text):
    reader = LogLines()
    assert reader.feed(data) + reader.finish() == text


def buffer_in(folder, min_free_bytes=0):
    return LogBuffer(Site("k8s", "0123abcd", folder, lambda: 0, lambda: None, min_free_bytes=min_free_bytes))


async def drained(held, only_end=False):
    cursor, pieces = {}, []
    while True:
        read = await held.read(cursor, 100_000, only_end)
        cursor, pieces = read.cursor, [*pieces, *read.pieces]
        if not read.more:
            return pieces


LINES_OF_64K = [b"%05d" % number * 13_107 + b"\n" for number in range(20)]


async def test_a_read_is_repeated_until_its_cursor_comes_back(tmp_path):
    held = buffer_in(tmp_path)
    for number in range(3):
        await held.add("key", "stream", b"line %d\n" % number, ("t", number))
    released = {"streams": {"old": ["s", 1]}, "backlog": "0123abcd", "entries": 7}
    first, again = await held.read(released, 10), await held.read(released, 10)
    assert (first, first.more, first.cursor["streams"]) == (again, True, {"old": ["s", 1], "key": ["t", 1]})
    rest = await held.read(first.cursor, 10)
    assert ([piece.data for piece in rest.pieces], rest.more) == ([b"line 2\n"], False)
    assert (await held.read(rest.cursor, 10)).pieces == ()


@pytest.mark.parametrize(
    ("most_bytes", "min_free_bytes", "kept"),
    [(1 << 30, 0, 20), (8 << 16, 0, 8), (1 << 30, 1 << 60, 4)],
    ids=["room", "buffer full", "disk full"],
)
async def test_without_room_the_oldest_text_goes_and_leaves_a_mark(
    tmp_path, monkeypatch, most_bytes, min_free_bytes, kept
):
    monkeypatch.setattr(buffer, "FILE_BYTES", 100_000)
    monkeypatch.setattr(buffer, "MAX_BYTES", most_bytes)
    held = buffer_in(tmp_path, min_free_bytes)
    for number, line in enumerate(LINES_OF_64K):
        await held.add("key", "", line, ("t", number))
    assert bool(held._files) == (not min_free_bytes)
    got = b"".join(piece.data for piece in await drained(held))
    assert got == (OVERFLOW if kept < 20 else b"") + b"".join(LINES_OF_64K[-kept:])
    assert not held._files


async def test_for_only_the_end_the_rest_is_counted_and_each_stream_goes_on_at_a_line(tmp_path):
    held = buffer_in(tmp_path)
    await held.add("quiet", "quiet", b"early\n", ("t", 0))
    await held.add("long", "long", b"the first half of a s3c", ("t", 0))
    for number, line in enumerate(LINES_OF_64K):
        await held.add("loud", "loud", line, ("t", number))
    await held.add("long", "long", b"ret\nnext\n", ("t", 1))
    pieces = await drained(held, only_end=True)
    assert b"".join(piece.data for piece in pieces) == b"".join(LINES_OF_64K[-4:]) + b"next\n"
    skipped = {piece.stream: piece.skipped for piece in pieces if piece.skipped}
    assert skipped == {"quiet": 6, "long": 27, "loud": (20 << 16) - LOG_END_BYTES}
