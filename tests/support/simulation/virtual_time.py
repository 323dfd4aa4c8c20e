"""An event loop on which waiting costs nothing, threads run in place, and a process can die at any await."""

import asyncio
import selectors
from contextvars import ContextVar

process = ContextVar("process", default=None)
"""The simulated process that the running task belongs to. Its `moment()` may kill it."""


class _Skipping(selectors.SelectSelector):
    time = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.time += timeout or 1e-5  # so that a loop that spins still lets time pass
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.time

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def run():
            try:
                moment()
                result = function(*arguments)
                moment()
            except asyncio.CancelledError:
                future.cancel()
            except Exception as error:
                future.done() or future.set_exception(error)
            else:
                future.done() or future.set_result(result)

        self.call_soon(run)
        return future


def moment():
    """A point just before or after an effect on the world. A dead process gets no further."""
    if current := process.get():
        current.moment()


def run_on_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)
