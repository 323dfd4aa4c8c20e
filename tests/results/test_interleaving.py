"""Ranks share a stream, so what the peers of a failed rank print may land anywhere in what it prints.

The lines are those of Open MPI 4.1 under srun and mpirun.
"""

import io
from itertools import combinations_with_replacement, permutations

import pytest

from runferry.results.failure import find_failure


def box(text):
    return f"{'-' * 74}\n{text}\n{'-' * 74}\n"


PEERS = [
    "[n1][[44923,1],2][btl_tcp.c:559] recv(19) failed: Connection reset by peer (104)\n",
    box(
        "An MPI communication peer process has unexpectedly disconnected.  This\n"
        "usually indicates a failure in the peer process (e.g., a crash or\n"
        "otherwise exiting without calling MPI_FINALIZE first).\n\n  Peer host:  n2"
    ),
    box(
        "WARNING: Open MPI failed to TCP connect to a peer MPI process.  This\nshould not happen.\n\n"
        "  Error:      Operation now in progress (115)"
    ),
]
CRASH = [
    "[n2:71] *** Process received signal ***\n",
    "[n2:71] Signal: Segmentation fault (11)\n",
    "[n2:71] Failing at address: (nil)\n[n2:71] *** End of error message ***\n",
]
ABORT = box("MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD\nwith errorcode 3.")
MPIRUN = [
    box("Primary job  terminated normally, but 1 process returned\na non-zero exit code."),
    box(
        "mpirun noticed that process rank 3 with PID 71 on node n2 exited on signal 11 (Segmentation fault)."
    ),
]
FAULTS = {
    "srun crash": ([*CRASH, "srun: error: n2: task 3: Segmentation fault\n"], "Segmentation fault"),
    "mpirun crash": ([*CRASH, *MPIRUN], "Segmentation fault"),
    "srun abort": ([ABORT, "srun: error: n2: task 2: Killed\n"], "MPI_ABORT"),
    "mpirun abort": ([ABORT], "MPI_ABORT"),
}


def interleavings(own):
    """With any one or two of the peers' messages."""
    for count in (1, 2):
        for messages in permutations(PEERS, count):
            for places in combinations_with_replacement(range(len(own), -1, -1), count):
                parts = [*own]
                for place, message in zip(places, messages, strict=True):
                    parts.insert(place, message)
                yield "".join(parts)


@pytest.mark.parametrize(("own", "words"), FAULTS.values(), ids=FAULTS)
def test_the_rank_that_failed_is_named_in_any_order(own, words):
    for log in interleavings(own):
        error = find_failure(io.BytesIO(log.encode())).error
        assert error.startswith("rank 3: ") and words in error, log
