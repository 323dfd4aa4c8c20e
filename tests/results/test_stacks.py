"""Which stacks are grouped, and which one leads. tests/workloads has stacks of real programs."""

import time

import pytest

from runferry.results import stacks

LOADING = "load_batch (src/data.py:41) <- main (train.py:9)"
REDUCING = "all_reduce (site-packages/torch/distributed/distributed_c10d.py:2806) <- main (train.py:10)"
WORKER = "select (/usr/lib/python3.11/selectors.py:415) <- _worker_loop (site-packages/torch/worker.py:1)"
AGENT = "_invoke_run (site-packages/torch/distributed/elastic/api.py:877)"


def line(pid, frames, parent=1, node="n1", program="python", **variables):
    ranks = "".join(f" {name}={value}" for name, value in variables.items())
    return f"runferry: stack of {program} (node={node} pid={pid} parent={parent}{ranks}): {frames}\n"


def summary(*lines):
    return stacks.read_hang("".join(lines)).summary


def test_the_one_rank_that_differs_leads_and_launchers_and_loaders_do_not_count():
    lines = [line(5, AGENT, node=node, SLURM_PROCID=task) for task, node in enumerate("ab")]
    for rank in range(16):
        place = {"node": "ab"[rank // 8], "RANK": rank, "SLURM_PROCID": rank // 8}
        lines += [line(10 + rank % 8, LOADING if rank == 1 else REDUCING, 5, **place)]
        lines += [line(20 + rank % 8, WORKER, 10 + rank % 8, **place)]
    hang = stacks.read_hang("".join(lines))
    assert hang.summary == "rank 1 is in `load_batch` (data.py:41); 15 ranks wait in `all_reduce`"
    assert hang.details.startswith(
        "rank 1:\n  load_batch (src/data.py:41)\n  main (train.py:9)\n\n15 ranks (0, 2, 3,"
    )


@pytest.mark.parametrize("stuck", [0, 1])
def test_of_two_ranks_the_one_outside_the_collective_leads(stuck):
    lines = [line(rank + 2, LOADING if rank == stuck else REDUCING, RANK=rank) for rank in (0, 1)]
    assert summary(*lines).startswith(f"rank {stuck} is in `load_batch`")


def test_ranks_that_spin_at_different_places_in_mpi_are_one_group():
    waiting = "{} (/lib/libmpi.so.40) <- PMPI_Barrier (/lib/libmpi.so.40) <- main (app.c:20)"
    lines = [line(rank + 2, waiting.format(f"poll_{rank}"), PMI_RANK=rank) for rank in (0, 1)]
    stuck = line(9, "sleep (../sysdeps/posix/sleep.c:55) <- solve(int) (app.c:7)", PMI_RANK=2)
    assert (
        summary(*lines, stuck) == "rank 2 is in `solve(int)` (app.c:7); ranks 0 and 1 wait in `MPI_Barrier`"
    )


def test_without_ranks_it_names_programs_and_counts_processes():
    forks = [line(pid, f"{WORKER} <- main (train.py:3)", 2) for pid in (3, 4)]
    lines = [line(2, LOADING), line(5, AGENT), *forks]
    assert summary(*lines) == "python is in `load_batch` (data.py:41); 2 processes wait in `select`"


def test_ranks_that_all_wait_at_one_place_are_said_to():
    assert (
        summary(*(line(rank + 2, REDUCING, RANK=rank) for rank in range(8)))
        == "8 ranks are in `main` (train.py:10)"
    )


def test_stacks_with_no_frame_of_the_jobs_own_give_no_summary():
    hang = stacks.read_hang(line(2, "? (/usr/bin/sleep)", program="sleep") + line(3, "", program="curl"))
    assert hang.summary == ""
    assert f"curl:\n  {stacks.NO_STACK}" in hang.details


def test_the_dump_of_an_aborted_python_is_read_from_its_own_stream():
    dump = [
        line(2, "", RUNFERRY_RANK=1).rstrip("\n"),
        "Fatal Python error: Aborted\n\nCurrent thread 0x1 (most recent call first):",
        '  File "pool.py", line 3 in serve\n\nThread 0x2 (most recent call first):',
        '  File "/w/data.py", line 41 in load_batch\n\nExtension modules: numpy',
    ]
    other = '[rank 0]   File "other.py", line 1 in other\n'
    log = "".join(f"[rank 1] {each}\n{other}" for each in "\n".join(dump).split("\n"))
    assert summary(log, line(2, "", RUNFERRY_RANK=1)) == "python is in `load_batch` (data.py:41)"


def test_a_line_that_only_begins_like_a_stack_is_passed_over_at_once():
    """A search holds Python's global lock, so a slow one stops the whole daemon."""
    began = time.thread_time()
    lines = ["runferry: stack of python (" + "a=" * 38 + "\n", line(2, LOADING)]
    assert summary(*lines) == "python is in `load_batch` (data.py:41)"
    assert time.thread_time() - began < 1
