import pytest

from runferry.model.data.state import LogState
from runferry.store.spool import Spool, add_lines
from tests.support.replies import a_job


@pytest.mark.parametrize(
    ("pieces", "log"),
    [
        ([("", b"a\nb\n")], b"a\nb\n"),
        ([("x", b"a\nb\n"), ("", b"c\n")], b"[x] a\n[x] b\nc\n"),
        ([("x", b"a"), ("x", b"b\nc"), ("x", b"\n")], b"[x] ab\n[x] c\n"),
        ([("x", b"a"), ("y", b"b\n"), ("x", b"c\n")], b"[x] a\n[y] b\n[x] c\n"),
        ([("", b"a"), ("y", b""), ("", b"b\n")], b"ab\n"),
    ],
)
def test_streams_are_named_and_never_share_a_line(pieces, log):
    state = LogState()
    assert b"".join(add_lines(state, *piece) for piece in pieces) == log


def test_what_was_written_and_never_recorded_is_dropped(tmp_path):
    spool, job = Spool(tmp_path, 1000), a_job("a")
    job.log = LogState()
    spool.append(job, job.log, b"kept\n")
    spool.append(job, job.log.model_copy(), b"written before a crash\n")

    spool.append(job, job.log, b"again\n")

    assert spool.tail(job, 100).data == b"kept\nagain\n"
    spool.seal(job, job.log)
    assert spool.log_path(job).read_bytes() == b"kept\nagain\n"


@pytest.mark.parametrize("cap", [10, 10_000])
@pytest.mark.parametrize("size", [5, 23, 200])
def test_a_tail_knows_its_line_number_also_past_the_cap(tmp_path, cap, size):
    spool, job = Spool(tmp_path, cap), a_job("a")
    job.log = LogState()
    for number in range(100):
        spool.append(job, job.log, b"%d\n" % number)

    tail = spool.tail(job, size)

    assert tail.data.split() == [b"%d" % number for number in range(tail.first_line, 100)]
    assert 0 < len(tail.data) <= size


@pytest.mark.parametrize("next_step", ["append", "seal"])
def test_the_end_that_a_power_cut_took_is_marked_and_moves_no_later_line(tmp_path, next_step):
    spool, job = Spool(tmp_path, 1000), a_job("a")
    job.log = LogState()
    spool.append(job, job.log, b"kept\nlost\n")
    spool.log_path(job).write_bytes(b"kept\n")

    if next_step == "append":
        spool.append(job, job.log, b"later\n")
    spool.seal(job, job.log)

    log = spool.log_path(job).read_bytes()
    assert log.startswith(b"kept\n     \n[runferry] 5 bytes are missing here")
    assert (len(log), log.endswith(b"later\n")) == (job.log.size, next_step == "append")
    assert "power cut" in job.log.cut  # so that tests in the log are not judged by what is left
