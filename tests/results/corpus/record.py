"""Runs the faults of faults.toml that have no log yet, as a job would, and keeps their logs.

    python -m tests.results.corpus.record [FOLDER...]

Each FOLDER is an installation of tools, with `bin` and perhaps `include` and `lib`. Nothing is downloaded.
No log is printed, so that one can be kept unread to judge the rules by.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
FAULTS = tomllib.loads((HERE / "faults.toml").read_text())
OFFLINE = {
    "GOPROXY": "off",
    "GOTOOLCHAIN": "local",
    "CONDA_NUMBER_CHANNEL_NOTICES": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def log_of(name):
    return HERE / "logs" / f"{name}.log"


def record(name, folders, home):
    on_error = next((HERE.parents[2] / "agent").rglob("on_error.sh"))
    work = shutil.copytree(HERE / "programs", home / name / "work")
    (script := home / name / "job/script").parent.mkdir()
    script.write_text(FAULTS[name]["run"] + "\n")
    env = {
        "PATH": ":".join([*(f"{folder}/bin" for folder in folders), os.environ["PATH"]]),
        "HOME": str(home),
        "RUSTUP_HOME": str(Path.home() / ".rustup"),
        "LANG": "C.UTF-8",
        "BASH_ENV": str(on_error),
    }
    for variable, part in (
        ("CPLUS_INCLUDE_PATH", "include"),
        ("LIBRARY_PATH", "lib"),
        ("LD_RUN_PATH", "lib"),
    ):
        env[variable] = ":".join(f"{folder}/{part}" for folder in folders)
    done = subprocess.run(
        ["bash", "-eo", "pipefail", script],
        cwd=work,
        env=env | OFFLINE | AS_ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=600,
        check=False,
    )
    log = done.stdout.decode(errors="replace")
    places = {home / name: "/home/ci", home: "/home/ci", **dict.fromkeys(folders, "/opt/tools")}
    for place, shown in (places | {sys.base_prefix: "/opt/python", Path.home(): "/home/ci"}).items():
        log = log.replace(str(place), shown)
    log = re.sub(r"(?<=https://)[\w.-]+", "example.org", log)
    log = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node1", log)
    if done.returncode and any(re.search(pattern, log) for pattern in FAULTS[name]["cause"][-1:]):
        log_of(name).write_text(log)
    else:
        print(f"{name}: it did not fail as planned (exit code {done.returncode})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for missing in (name for name in FAULTS if not log_of(name).exists()):
            record(missing, sys.argv[1:], Path(temporary))
