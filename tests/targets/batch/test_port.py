"""RUNFERRY_PORT."""

import socket
import subprocess
from contextlib import ExitStack

from runferry.targets.shell import SCRIPTS


def test_jobs_that_draw_the_same_port_get_different_ones_and_none_that_is_in_use():
    script = f"{SCRIPTS['batch/port.sh']}\nRANDOM=1; rf_reserve_port; echo $RUNFERRY_PORT; read -r"
    with ExitStack() as held:

        def reserve():
            job = subprocess.Popen(["bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            return job, int(held.enter_context(job).stdout.readline())

        (first, port), (_, second) = reserve(), reserve()
        held.enter_context(socket.create_server(("127.0.0.1", port)))
        first.communicate()
        assert len({port, second, reserve()[1]}) == 3


async def test_all_tasks_of_a_job_get_the_same_port(any_target):
    run = await any_target.run("echo $RUNFERRY_PORT", nodes=2, tasks_per_node=2)
    [port] = {int(run.streams[f"rank {rank}"]) for rank in range(4)}
    assert 20000 <= port < 29000
