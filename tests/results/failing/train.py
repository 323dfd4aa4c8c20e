"""Fails in the way that its argument names."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

RANK = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")


class Diverged(Exception):
    pass


def exception():
    raise ValueError("shapes differ")


def deep(depth=0):
    if depth == 14:
        raise KeyError(f"layer {depth}")
    if depth % 2:  # two places, since Python folds frames that repeat
        return deep(depth + 1) + 1
    return deep(depth + 1)


def chained():
    try:
        Path("no/checkpoint").read_bytes()
    except OSError as error:
        raise RuntimeError("no checkpoint") from error


def own_class():
    raise Diverged("at step 7")


def try_an_import():
    try:
        __import__("apex_")
    except ImportError:
        traceback.print_exc()


def nan():
    try_an_import()
    print("step 1: loss 0.9")
    sys.exit("loss is NaN")


def own_words():
    try_an_import()
    sys.exit("accuracy 0.3 is below 0.9")


def child():
    subprocess.run([sys.executable, __file__, "exception"], check=True)


def hang():
    print("waiting for data")
    time.sleep(600)


def segfault():
    ctypes.string_at(0)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def rank_3():
    exception() if RANK == "3" else hang()


def rank_3_crashes():
    segfault() if RANK == "3" else hang()


def rank_3_and_peers():
    """The others fail as soon as rank 3 has, as they would in a collective."""
    if RANK == "3":
        exception()
    while not Path("one-failed").exists():
        time.sleep(0.1)
    raise RuntimeError("a collective was aborted")


globals()[sys.argv[1]]()
