"""Slurm's output, and the verdicts for states that the lab cannot produce."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runferry.errors import UnavailableError
from runferry.targets.slurm.states import verdict
from runferry.targets.slurm.states.output import UNREADABLE, Row, read_job_id, read_sacct, read_squeue

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)
HEADER = "JobID|State\n"
CHATTER = st.text(st.characters(exclude_characters="|")).map(lambda text: f"banner {text}")


def accounted(*rows):
    return read_sacct(HEADER + "".join(f"{row}|10|20|n[1-2]|10|/|rf-a\n" for row in rows))


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("4711\n", "4711"),
        ("4711;cluster\n", "4711"),
        ("sbatch: lua: you have\n300\nhours left\n4711;lab\nsbatch: goodbye 1\n", "4711"),
        ("Submitted batch job 4711\r\n", "4711"),
        ("sbatch: error: limit is 20\n", None),
    ],
)
def test_job_ids(text, job):
    assert read_job_id(text) == job


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["7|COMPLETED|0:0"], ("success", None, 0, "")),
        (["7|COMPLETED|2:0"], ("failure", "job", 2, "Exited with code 2")),
        (["7|FAILED|0:0"], ("failure", "job", None, "Failed")),
        (["7|FAILED|0:9"], ("failure", "job", 137, "SIGKILL")),
        (["7|FAILED|0:53"], ("failure", "cluster", None, "write to the workspace")),
        (["7|TIMEOUT|0:0"], ("timed_out", "job", 0, "Hit its limit of 30 minutes")),
        (["7|DEADLINE|0:0"], ("timed_out", "job", 0, "--deadline")),
        (["7|OUT_OF_MEMORY|0:125"], ("failure", "job", None, "out of memory")),
        (["7|CANCELLED by 1001|0:0"], ("cancelled", None, 0, "by ada")),
        (["7|NODE_FAIL|1:0"], ("failure", "cluster", 1, "n[1-2]")),
        (["7|BOOT_FAIL|0:0"], ("failure", "cluster", 0, "boot")),
        (["7|PREEMPTED|0:0"], ("failure", "cluster", 0, "Preempted")),
        (["7|NODE_FAIL|0:0", "7|COMPLETED|0:0"], ("success", None, 0, "")),
        (["7_0|NODE_FAIL|0:0", "7_1|FAILED|3:0"], ("failure", "job", 3, "Array task 1")),
        (["7_0|COMPLETED|0:0", "7_[1-9%2]|CANCELLED by 0|0:0"], ("cancelled", None, 0, "[1-9%2]")),
        (["7+0|COMPLETED|0:0", "7+1|TIMEOUT|0:0"], ("timed_out", "job", 0, "Component 1")),
    ],
)
def test_verdicts(rows, expected):
    outcome = verdict.outcome_of(accounted(*rows), 30, "ada")
    assert (outcome.conclusion, outcome.cause, outcome.exitcode) == expected[:3]
    assert expected[3] in outcome.reason


@pytest.mark.parametrize(
    ("state", "phase"),
    [
        *[(state, "queued") for state in ("PENDING", "CONFIGURING", "REQUEUED", "SPECIAL_EXIT")],
        *[(state, "running") for state in ("RUNNING", "COMPLETING", "SUSPENDED", "NEW_IN_2030")],
    ],
)
def test_other_states_are_not_finished(state, phase):
    observation = verdict.while_live(accounted("7_0|FAILED|1:0", f"7_1|{state}|0:0"), 0)
    assert (observation.phase, observation.state, observation.outcome) == (phase, state, None)


@pytest.mark.parametrize("read", [read_squeue, read_sacct])
def test_no_output_is_not_an_empty_list(read):
    assert read(HEADER) == []
    with pytest.raises(UnavailableError):
        read("")
    [row] = read(f"{HEADER}7|RUNNING|a new shape|rf-0123abcd-job-1\n")
    assert (row.job, row.mark, row.state) == ("7", "rf-0123abcd-job-1", UNREADABLE)


ROWS = st.builds(
    Row,
    job=st.integers(1, 2**26).map(str),
    part=st.sampled_from(["", "_0", "_[3-9%2]", "+1"]),
    mark=st.text(st.characters(exclude_characters="\n")),
    state=st.sampled_from([*verdict.ENDED, "RUNNING", "NEW_STATE"]),
    code=st.integers(0, 255),
    signal=st.integers(0, 127),
    started_at=st.integers(1, 2**32),
    ended_at=st.none() | st.integers(1, 2**32),
    nodes=st.just("n[1-2],m"),
    restarts=st.integers(0, 9),
    reason=st.sampled_from(["None", "ReqNodeNotAvail, UnavailableNodes:n[1-4]"]),
    cancelled_by=st.none(),
    run_seconds=st.just(0),
    expected_at=st.none(),
    preempted_at=st.none(),
    root=st.none(),
    request=st.none(),
)


@SEEDED
@given(st.lists(st.tuples(ROWS, CHATTER), max_size=3), st.booleans())
def test_squeue_rows_survive_any_name_any_chatter_and_either_form_of_exit_code(rows, is_old_release):
    lines = ["JOBID|STATE"]
    for row, chatter in rows:
        code = row.code << 8 | row.signal if is_old_release else f"{row.code}:{row.signal}"
        fields = [row.job + row.part, row.state, code, row.started_at, row.ended_at or "N/A", row.nodes]
        lines += [chatter, "|".join(map(str, [*fields, row.restarts, "N/A", row.mark, "(null)", row.reason]))]
    assert read_squeue("\n".join(lines)) == [row for row, _ in rows]


@SEEDED
@given(st.lists(ROWS, min_size=1, max_size=3))
def test_only_parts_that_all_completed_with_0_are_green(rows):
    rows = [row._replace(code=row.code % 2, signal=row.signal % 2) for row in rows]
    is_green = not verdict.live_rows(rows) and verdict.outcome_of(rows, None).conclusion == "success"
    assert is_green == all((row.state, row.code, row.signal) == ("COMPLETED", 0, 0) for row in rows)
