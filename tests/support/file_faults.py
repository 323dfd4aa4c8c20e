"""Real faults of a file system, each confined to one folder. They need root."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.lab import ROOT

STALE_VIEW = ROOT / "tests/lab/stale-view.sh"


@contextmanager
def _mounted(folder, kind, options, **settings):
    command = ["mount", "--no-canonicalize", "--internal-only", "-t", kind, "-o", options, "fault", folder]
    subprocess.run(command, check=True, **settings)
    try:
        yield
    finally:
        subprocess.run(["umount", "--no-canonicalize", "--internal-only", "--lazy", folder], check=True)


@contextmanager
def dead_folder(folder, fault):
    """A FUSE mount that nobody serves. Whatever touches it "hangs" until the block ends, or "fails"."""
    with Path("/dev/fuse").open("r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        with _mounted(folder, "fuse", options, pass_fds=[device.fileno()]):
            if fault == "fails":
                device.close()
            try:
                yield
            finally:
                device.close()


@contextmanager
def unreadable_file(path):
    """Its name and size are still known, but a read hangs until the block ends, as when its storage server is gone."""
    unmount = ["umount", "--no-canonicalize", "--internal-only", "--lazy"]
    with tempfile.TemporaryDirectory() as real, tempfile.TemporaryDirectory() as view, ExitStack() as undo:
        Path(real, "file").write_bytes(path.read_bytes())
        subprocess.run(["bindfs", "-o", "attr_timeout=3600,entry_timeout=3600", real, view], check=True)
        undo.callback(subprocess.run, [*unmount, view], check=True)
        subprocess.run(["mount", "--bind", f"{view}/file", path], check=True)
        undo.callback(subprocess.run, [*unmount, path], check=True)
        path.stat()
        [server] = _processes("bindfs", view)
        os.kill(server, signal.SIGSTOP)
        undo.callback(os.kill, server, signal.SIGCONT)
        yield


def small_disk(folder, kilobytes):
    return _mounted(folder, "tmpfs", f"size={kilobytes}k,mode=777")


def make_many_files(folder, count):
    """They are links to a few empty files, which is far quicker than making each."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        if number % 50_000:  # a file may have 65,000 names
            os.link(f"{folder}/{number - number % 50_000}.log", f"{folder}/{number}.log")
        else:
            (folder / f"{number}.log").touch()


def finds_in(text):
    """How many `find` processes have this text among their arguments."""
    return len(_processes("find", text))


def _processes(program, text):
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            command = path.read_bytes()
            if command.startswith(f"{program}\0".encode()) and text.encode() in command:
                pids.append(int(path.parent.name))
    return pids
