"""Imitates torchrun: runs train.py as four ranks, marks their tracebacks, and reports the first to fail."""

import os
import signal
import subprocess
import sys
from pathlib import Path


class ChildFailedError(Exception):
    pass


command = [sys.executable, "train.py", sys.argv[1]]
ranks = [
    subprocess.Popen(command, env=os.environ | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
    for rank in range(4)
]
pid, status = os.wait()
code, first = os.waitstatus_to_exitcode(status), [each.pid for each in ranks].index(pid)
Path("one-failed").touch()
for rank, process in enumerate(ranks):  # so the first to fail is not the first in the log
    if code < 0 and rank != first:
        process.terminate()
    sys.stderr.writelines(f"[rank{rank}]: {line}" for line in process.stderr)
print(f"E1229 05:00:00.000 api.py:869] failed (exitcode: {code}) local_rank: {first} (pid: {pid})")
how = f"Signal {-code} ({signal.Signals(-code).name}) received by PID {pid}" if code < 0 else "<N/A>"
raise ChildFailedError(f"""
{"=" * 60}
train.py FAILED
{"-" * 60}
Failures:
  <NO_OTHER_FAILURES>
{"-" * 60}
Root Cause (first observed failure):
[0]:
  time      : 2026-12-29_05:00:00
  host      : localhost
  rank      : {first} (local_rank: {first})
  exitcode  : {code} (pid: {pid})
  error_file: <N/A>
  traceback : {how}
{"=" * 60}""")
