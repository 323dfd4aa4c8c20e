"""Real PyTorch and MPI programs for jobs on the lab's Slurm, and the means to see that nothing of them is left."""

import json
from contextlib import suppress
from pathlib import Path

from tests.support.lab import ROOT, lab_env
from tests.support.slurm import slurm, ssh_settings
from tests.support.waiting import until

FILES = {name: (ROOT / "tests/workloads" / name).read_text() for name in ("train.py", "app.c")}
# The lab's nodes share a host name, so their shared memory would collide. All traffic stays on loopback.
ON_ONE_HOST = (
    "export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo",
    "export UCX_TLS=self,sm GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1",
)
# A busy machine may take longer to start a program than the job may be silent.
UNTIL_READY = "(until [ -e ready ]; do echo starting; sleep 1; done) &\n"


def folder_of(tool):
    return lab_env("workloads")[f"{tool.upper()}_BIN"]


def setup(*tools):
    return [*ON_ONE_HOST, *(f"PATH={folder_of(tool)}:$PATH" for tool in tools)]


def target(folder, *tools):
    """A section of config.toml for Slurm over SSH, whose jobs have these tools on their PATH."""
    return {
        "kind": "slurm",
        "workspace": str(folder),
        "setup": setup(*tools),
        "poll_seconds": 1,
        **ssh_settings(),
    }


async def run_jobs(stack, jobs, files=FILES, seconds=180, **keys):
    """The client of one request, once that has ended and nothing of it is left."""
    client = stack.submit(json.dumps({"jobs": jobs, **keys}), files=files)
    await stack.start()
    await client.ended(seconds)
    print(client.output)  # shown when the test fails
    instance = stack.events("daemon.started")[0]["instance"]
    await until(lambda: not processes_of(instance), "the jobs' processes to end")
    if any(section["kind"] == "slurm" for section in stack.config["targets"].values()):
        await until(lambda: instance not in slurm("squeue", "-h", "-o", "%j"), "Slurm's jobs to end")
    return client


def processes_of(instance):
    """Those of a daemon's jobs. Each has the path of its workspace in its environment."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            pids += [path.parent.name] * (f"/attempts/rf-{instance}-".encode() in path.read_bytes())
    return pids
