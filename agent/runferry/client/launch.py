"""Gives a session what it needs from the process: signals, connections, a view and an exit code."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn

import aiohttp

from runferry.client.api import CallerApi
from runferry.client.caller import find_caller, in_workflow
from runferry.client.output.actions_view import ActionsView
from runferry.client.output.out import OutFolder
from runferry.client.output.view import View
from runferry.client.session import Session, Surroundings
from runferry.errors import RunferryError
from runferry.github.transport import open_transport

Flow = Callable[[Surroundings], Coroutine[Any, Any, int]]

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _choose_view() -> View:
    if in_workflow(os.environ):
        return ActionsView()
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from runferry.client.output.live_view import LiveView  # the action does not install rich

        return LiveView()
    return View()


def launch(flow: Flow, out: Path | None) -> NoReturn:
    """Run a command's flow and exit with its code. Errors go through the view, since they can quote others' text."""
    view = _choose_view()
    try:
        around = Surroundings(os.environ, view, OutFolder(out) if out else None)
        code = asyncio.run(_with_signals(flow, around))
    except RunferryError as error:
        view.fail(str(error))
        code = error.exit_code
    finally:
        view.close()
    sys.exit(code)


async def _with_signals(flow: Flow, around: Surroundings) -> int:
    loop = asyncio.get_running_loop()
    for number in SIGNALS:
        loop.add_signal_handler(number, around.signalled.set)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        terminals = [stream.fileno() for stream in (sys.stdout, sys.stderr) if stream.isatty()]
        loop.add_signal_handler(signal.SIGHUP, _hang_up, terminals, around.signalled)
    return await flow(around)


def _hang_up(terminals: list[int], signalled: asyncio.Event) -> None:
    """The terminal has gone: cancel as for Ctrl-C. Output is discarded, since a failed write would cut that short."""
    with Path(os.devnull).open("wb") as nowhere:
        for terminal in terminals:
            os.dup2(nowhere.fileno(), terminal)
    signalled.set()


@asynccontextmanager
async def open_session(around: Surroundings, repository: str | None = None) -> AsyncIterator[Session]:
    caller = find_caller(around.env, repository)
    async with open_transport() as transport, aiohttp.ClientSession(trust_env=True) as storage:
        yield Session(CallerApi(caller, transport, time.time, around.view.say), storage, around)
