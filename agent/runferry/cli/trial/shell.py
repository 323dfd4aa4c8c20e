"""`try --shell`: lends this process's terminal to the job that waits for one."""

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress

from runferry.client.output.view import View
from runferry.daemon.core.context import DaemonContext, handle_of
from runferry.errors import InputError, describe_error
from runferry.model.data.plan import JobSpec, Plan
from runferry.model.protocol.reply import JobReport
from runferry.targets.interactive import HasShells, Terminal, WaitingShell, WindowSize, waiting_shell

KEEP_ALIVE_SECONDS = 30  # proxies close a connection that is idle


def job_for_shell(plan: Plan) -> JobSpec:
    """The one job that `--only` named, which no other job of the plan needs."""
    needed = {key for job in plan.jobs for key in job.needs}
    job, *others = (job for job in plan.jobs if job.key not in needed)
    if others:
        slugs = ", ".join(each.slug for each in (job, *others[:9]))
        raise InputError(f"--shell takes one job. Name one with --only: {slugs}")
    if job.left_out or job.manifest:
        why = job.left_out or "It is a manifest, which runs as it is"
        raise InputError(f"{job.where}: --shell cannot be used with the job {job.name!r}. {why}")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("--shell needs a terminal")
    return job


class ShellView(View):
    """Plain lines, which are held back while the shell has the terminal."""

    def __init__(self, slug: str) -> None:
        super().__init__()
        self.slug = slug
        self._waiting: asyncio.Future[WaitingShell] = asyncio.Future()
        self._held: list[str] | None = None
        self._is_connected = False

    def write(self, text: str) -> None:
        if self._held is None:
            super().write(text)
        else:
            self._held.append(text)

    def log(self, job: JobReport, lines: Sequence[str]) -> None:
        for line in lines:
            if job.slug == self.slug and not self._waiting.done() and (shell := waiting_shell(line)):
                self._waiting.set_result(shell)
            else:
                super().log(job, [line])

    async def lend_terminal(self, context: DaemonContext, cancel: asyncio.Event) -> None:
        """Sets `cancel` if the shell cannot be reached, so that the job does not wait until its time limit."""
        shell = await self._waiting
        try:
            job = next(job for job in context.record.jobs() if job.spec.slug == self.slug)
            backend = context.targets[job.target].backend
            assert isinstance(backend, HasShells)
            self.say(
                f"{job.spec.name}: a shell in its first task. Up recalls its commands, and `exit` ends it"
            )
            with self._raw_terminal(), _terminal_events() as events:
                terminal = Terminal(os.environ.get("TERM") or "xterm", _window_size(), events, self._show)
                await backend.open_shell(handle_of(job), shell, terminal)
        except Exception as error:
            self.say(f"the connection to the shell ended: {describe_error(error, 'shell')}")
        finally:
            if not self._is_connected:
                cancel.set()

    async def _show(self, data: bytes) -> None:
        self._is_connected = True
        with suppress(OSError):  # the terminal has gone, and its SIGHUP cancels the job
            sys.stdout.buffer.write(data)
            sys.stdout.flush()

    @contextmanager
    def _raw_terminal(self) -> Iterator[None]:
        before, self._held = termios.tcgetattr(sys.stdin), []
        tty.setraw(sys.stdin)
        try:
            yield
        finally:
            with suppress(termios.error):
                termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
            held, self._held = self._held, None
            self.write("\n".join(["", *held]))


def _window_size() -> WindowSize:
    with suppress(termios.error):
        rows, columns = termios.tcgetwinsize(sys.stdin)
        return WindowSize(rows or 24, columns or 80)
    return WindowSize(24, 80)


@contextmanager
def _terminal_events() -> Iterator[AsyncIterator[bytes | WindowSize]]:
    loop, keyboard = asyncio.get_running_loop(), sys.stdin.fileno()
    queue: asyncio.Queue[bytes | WindowSize] = asyncio.Queue()

    def read_keys() -> None:
        keys = b""
        with suppress(OSError):
            keys = os.read(keyboard, 4096)
        queue.put_nowait(keys)
        if not keys:
            loop.remove_reader(keyboard)

    async def events() -> AsyncIterator[bytes | WindowSize]:
        """They end when the terminal has gone."""
        while True:
            event: bytes | WindowSize = _window_size()
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    event = await queue.get()
            if not event:
                return
            yield event

    loop.add_signal_handler(signal.SIGWINCH, lambda: queue.put_nowait(_window_size()))
    loop.add_reader(keyboard, read_keys)
    try:
        yield events()
    finally:
        loop.remove_reader(keyboard)
        loop.remove_signal_handler(signal.SIGWINCH)
