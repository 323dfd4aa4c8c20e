"""Every Python of a job imports this at its start, so that runferry can ask for its stack if the job hangs.

At a signal, the process writes its main thread's stack to a deleted file, and goes on. stacks.sh reads that
through /proc. This file must be valid in any release of Python, and import nothing that is slow to load.
"""

# ruff: noqa: PTH108, PTH120

import os
import sys

SIGNAL = 60  # a real-time signal, which programs have no other use for

try:
    import faulthandler

    _path = "/dev/shm/runferry-stack." + str(os.getpid())
    _file = os.open(_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(_path)
    faulthandler.register(SIGNAL, _file, all_threads=False)  # to read a thread that runs on is not safe
except Exception:
    pass

# Leave the path as the job would have had it, and load the sitecustomize that this one hides.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_own = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    pass
finally:
    sys.modules.setdefault("sitecustomize", _own)
