"""The pure parts of following a log: resuming a stream, and holding lines until the daemon has stored them."""

import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runferry.model.globs import Globs
from runferry.targets.kubernetes.globs import expression_of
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


async def test_a_read_is_repeated_until_its_cursor_comes_back(tmp_path):
    held = LogBuffer(tmp_path)
    for number in range(3):
        await held.add("key", "stream", b"line %d\n" % number, ("t", number))
    first, again = await held.read({}, 60), await held.read({}, 60)
    assert (first, first.more, first.cursor["streams"]) == (again, True, {"key": ["t", 1]})
    rest = await held.read(first.cursor, 60)
    assert ([piece.data for piece in rest.pieces], rest.more) == ([b"line 2\n"], False)
    assert (await held.read(rest.cursor, 10)).pieces == ()
    held.close()


async def test_the_bound_is_on_what_waits_and_going_past_it_leaves_a_mark(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "FILE_BYTES", 90)
    monkeypatch.setattr(buffer, "MOST_FILES", 3)
    held, cursor, got = LogBuffer(tmp_path), {}, b""
    for number in range(130):
        if number < 120:
            await held.add("key", "", b"%04d\n" % number, ("t", number))
        if not 100 <= number < 120:
            read = await held.read(cursor, 100)
            cursor, got = read.cursor, got + b"".join(piece.data for piece in read.pieces)
    kept, mark, after = got.partition(OVERFLOW)
    assert (mark, after, cursor["streams"]) == (OVERFLOW, b"", {"key": ["t", 119]})
    assert 100 < len(kept) / 5 < 110
    assert kept == b"".join(b"%04d\n" % number for number in range(len(kept) // 5))
    held.close()


@pytest.mark.parametrize(
    "glob",
    [
        "*.txt",
        "a/*.txt",
        "a/**/*.txt",
        "**/c.txt",
        "a/**",
        "a",
        "./a/b",
        "a/?.txt",
        "a/[!b].txt",
        "a/[^b].txt",
        "a/[!-b].txt",
        "a/[!b-].txt",
        "a*[!x]c.txt",
        "x+(y).txt",
    ],
)
def test_grep_in_the_pod_reads_a_glob_as_the_other_targets_do(glob):
    paths = [
        "c.txt",
        "cxtxt",
        "a/b.txt",
        "a/c.txt",
        "a/b/c.txt",
        "a/b/c.bin",
        "ab/c.txt",
        "abc.txt",
        "x+(y).txt",
    ]
    listing = "".join(f"./{path}\n" for path in paths)
    found = subprocess.run(
        ["grep", "-E", expression_of([glob])], input=listing, capture_output=True, text=True, check=True
    )
    assert re.findall(r"\./(.*)", found.stdout) == [path for path in paths if Globs([glob]).matches(path)]
