"""How a step stands, for each thing that its markers and its allocation can say."""

from dataclasses import replace

import pytest

from runferry.model.data.plan import Allocation
from runferry.model.data.state import Attempt
from runferry.targets.batch.endings import CANCELLED, FAULTS, by_exit_code, timed_out
from runferry.targets.batch.steps import observe_step
from runferry.targets.hosts.interface import Entry
from runferry.targets.interface import Handle, Observation
from runferry.targets.workspace.markers import read_markers
from tests.support.slurm import make_spec

QUEUED, RUNNING = Observation("queued", "PENDING"), Observation("running", "RUNNING", started_at=1)
SUSPENDED = Observation("running", "SUSPENDED", "Slurm has suspended it", 1)
IN_GRACE = replace(RUNNING, preempted_at=50)
BEGUN = "timed@10 started.0.0@10"
PAST_ITS_LIMIT = f"{BEGUN} fault.0.0.timeout@40 stopped.0.0.143.0@40"
WAITS, RUNS = ("queued", None, None), ("running", None, None)
PASSED, FAILED = ("ended", "success", None), ("ended", "failure", "job")
TIMED_OUT, RETRIED = ("ended", "timed_out", "job"), ("ended", "failure", "cluster")


def ended(outcome):
    return Observation("ended", outcome.state, started_at=1, ended_at=60, outcome=outcome)


TABLE = {
    "in the queue": ("", QUEUED, WAITS),
    "no room yet": ("", RUNNING, WAITS),
    "running": (BEGUN, RUNNING, RUNS),
    "passed": (f"{BEGUN} exited.0.0.0.0@20", RUNNING, PASSED),
    "failed": (f"{BEGUN} exited.0.0.3.0@20", RUNNING, FAILED),
    "failed in setup": ("exited.0.0.1.0@20", RUNNING, FAILED),
    "its own code 75": (f"{BEGUN} exited.0.0.75.0@20", RUNNING, FAILED),
    "told to stop, and exited with 0": (f"{BEGUN} stopped.0.0.0.0@20", RUNNING, FAILED),
    "never launched": ("fault.0.0.unlaunched@20 exited.0.0.75.0@20", RUNNING, RETRIED),
    "suspended": (BEGUN, SUSPENDED, RUNS),
    "passed after a long suspension": (f"{BEGUN} exited.0.0.0.0@900", RUNNING, PASSED),
    "at its limit": (PAST_ITS_LIMIT, RUNNING, TIMED_OUT),
    "at its limit, and the nodes were given back": (PAST_ITS_LIMIT, ended(CANCELLED), TIMED_OUT),
    "at its limit, before a requeue": (PAST_ITS_LIMIT, ended(FAULTS["requeued"]), TIMED_OUT),
    "at a limit that Slurm keeps": ("started.0.0@10 exited.0.0.0.0@75", RUNNING, TIMED_OUT),
    "passed before a grace time": (f"{BEGUN} exited.0.0.0.0@20", IN_GRACE, PASSED),
    "exited with 0 in a grace time": (f"{BEGUN} exited.0.0.0.0@51", IN_GRACE, RUNS),
    "knows that it was preempted": (f"{BEGUN} fault.0.0.preempted@51 exited.0.0.75.0@51", RUNNING, RUNS),
    "and its allocation does not": (
        f"{BEGUN} fault.0.0.preempted@51 exited.0.0.75.0@51",
        ended(by_exit_code(0)),
        RETRIED,
    ),
    "still waiting at a preemption": ("", ended(FAULTS["preempted"]), RETRIED),
    "ended by a requeue": (f"{BEGUN} stopped.0.0.143.0@60", ended(FAULTS["requeued"]), RETRIED),
    "ended by the allocation's limit": (f"{BEGUN} stopped.0.0.0.0@60", ended(timed_out(1)), TIMED_OUT),
    "passed as the nodes were given back": (f"{BEGUN} exited.0.0.0.0@60", ended(CANCELLED), PASSED),
    "came after an idle end": ("", ended(by_exit_code(0)), RETRIED),
    "ran, and left no result": (BEGUN, ended(by_exit_code(0)), ("ended", "failure", "lost")),
}


@pytest.mark.parametrize(("files", "allocation", "expected"), TABLE.values(), ids=TABLE)
def test_a_step(files, allocation, expected):
    names_and_times = (each.split("@") for each in files.split())
    markers = read_markers(
        Entry(f"out/{name}", "file", 0, 0, int(at) * 10**9, 0, 0) for name, at in names_and_times
    )
    spec = make_spec("true", allocation=Allocation(name="a"), timeout_minutes=1)
    handle = Handle("request", spec, Attempt(mark="mark", target="t", submitted_at=0))
    seen = observe_step(handle, markers, allocation)
    assert (
        seen.phase,
        seen.outcome and seen.outcome.conclusion,
        seen.outcome and seen.outcome.cause,
    ) == expected
