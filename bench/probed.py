"""`runferry`, with a heartbeat on its event loop, for what cannot be seen from outside: stalls and tasks.

Once a second it prints the time; the longest delay of a beat, with the CPU time that the process used and the
time that the loop waited for a core in that beat; and how many tasks and objects there are.
With SIMULATED_TARGET set, a `local` target is the simulation's.
"""

import asyncio
import os
import sys
import time

from runferry.cli.main import main

BEAT_SECONDS = 0.02


async def beat():
    with open("/proc/thread-self/schedstat", "rb") as scheduler:  # noqa: PTH123

        def clocks():
            waited = int(os.pread(scheduler.fileno(), 100, 0).split()[1]) / 1e9
            return time.monotonic(), time.process_time(), waited

        before = clocks()
        while True:
            worst, print_at = (0, 0, 0), before[0] + 1
            while before[0] < print_at:
                await asyncio.sleep(BEAT_SECONDS)
                now = clocks()
                worst = max(
                    worst, (now[0] - before[0] - BEAT_SECONDS, now[1] - before[1], now[2] - before[2])
                )
                before = now
            print(time.time(), *worst, len(asyncio.all_tasks()), sys.getallocatedblocks(), flush=True)


class Beating(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self):
        loop = super().new_event_loop()
        self.heart = loop.create_task(beat())
        return loop


def simulate_target():
    from runferry.targets.local import kind
    from tests.support.simulation.cluster import Cluster, SimulatedTarget

    class Sliced(SimulatedTarget):
        """It works on the daemon's loop, so one pass over all jobs would count as the daemon's stall."""

        async def observe(self, handles):
            return await in_slices(super().observe, handles)

        async def read_logs(self, handles):
            return await in_slices(super().read_logs, handles)

    kind.open_target = lambda config, site: Sliced(Cluster(time.time), site)


async def in_slices(call, handles, size=1000):
    answers = {}
    for start in range(0, len(handles), size):
        answers |= await call(handles[start : start + size])
    return answers


if __name__ == "__main__":
    if os.environ.get("SIMULATED_TARGET"):
        simulate_target()
    asyncio.set_event_loop_policy(Beating())
    main()
