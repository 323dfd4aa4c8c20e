"""Starts the parts of a trial, sends its request through them, and clears up."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import structlog
from structlog.typing import EventDict

from runferry.cli.sandbox_config import REPOSITORY
from runferry.cli.trial import folders
from runferry.cli.trial.config import TrialAdmission, new_sandbox, read_plan, trial_config
from runferry.cli.trial.shell import ShellView, job_for_shell
from runferry.client.following.pace import Pace
from runferry.client.launch import open_session
from runferry.client.request.compose import Order
from runferry.client.request.keys import cache_folder
from runferry.client.session import Surroundings
from runferry.daemon.app import open_context, run_daemon
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.process.logging import configure_logging
from runferry.errors import UnavailableError
from runferry.event_loop import in_background
from runferry.model.config.sections import Config
from runferry.model.data.plan import Plan
from runferry.sandbox.core import Sandbox
from runferry.sandbox.folder import add_folder
from runferry.sandbox.server import HOST, serve
from runferry.store.folder import open_folder_storage

PACE = Pace(early=0.2, late=0.5, with_storage=0.2)
CONFIRM_SECONDS = 20
TOLD_BY_THE_CLIENT = ("request.refused",)


@dataclass(frozen=True)
class Trial:
    """What one `runferry try` was asked to do."""

    order: Order  # without its secrets, for which there is no key yet
    secrets: dict[str, str]
    base: Config | None
    web: bool
    keep: bool  # its workspaces stay
    target: str | None  # for the jobs that name none
    shell: bool  # in place of the last job's commands


async def run_trial(trial: Trial, around: Surroundings) -> int:
    plan = read_plan(trial.order, trial.base, trial.target)
    if trial.shell:
        around = replace(around, view=ShellView(job_for_shell(plan).slug))
    view, order = around.view, trial.order
    _log_only_trouble(view.say)
    _keep_loopback_off_proxies()
    sandbox, trials = new_sandbox(), folders.trials_in(cache_folder(around.env))
    ours = [trials, around.out.path] if around.out else [trials]
    without = [path for path in ours if not order.root.is_relative_to(path)]
    await asyncio.to_thread(add_folder, sandbox, REPOSITORY, order.root, without=without, follow_edits=False)
    async with serve(sandbox):
        if trial.web:
            view.say(f"the checks, as GitHub would show them: {sandbox.page_url}")
        async with _trial_folder(trials, view.say) as folder:
            config, public_key = trial_config(sandbox, folder, trial.base, plan, order.queue)
            folders.remember(folder, config, trial.keep)
            order = replace(order, secrets=trial.secrets, public_key=public_key)
            workflow_job = _as_a_workflow_job(around, sandbox, folder)
            code = await _beside_daemon(config, plan, folder, replace(trial, order=order), workflow_job)
        if trial.web and not around.signalled.is_set():
            view.say(f"the checks stay at {sandbox.page_url} until you press Ctrl-C")
            await around.signalled.wait()
    return code


def _as_a_workflow_job(around: Surroundings, sandbox: Sandbox, folder: Path) -> Surroundings:
    """Nothing of the real environment is kept, so that no real token or server is used."""
    env = sandbox.start_job().env | {"RUNNER_TEMP": str(folder)}
    return replace(around, env=env, pace=PACE, confirm_seconds=CONFIRM_SECONDS)


@asynccontextmanager
async def _trial_folder(trials: Path, say: folders.Say) -> AsyncIterator[Path]:
    with folders.new_trial(trials) as folder:
        sweep = asyncio.create_task(folders.clear_dead_trials(trials, say))
        try:
            yield folder
        finally:
            await asyncio.gather(sweep, folders.clear(folder, say))


async def _beside_daemon(config: Config, plan: Plan, folder: Path, trial: Trial, around: Surroundings) -> int:
    async with AsyncExitStack() as stack:
        storage = None
        if config.storage is None:
            storage = await stack.enter_async_context(open_folder_storage(folder / "storage"))
        context = await stack.enter_async_context(open_context(config, storage=storage))
        context.trims_workspaces = not trial.keep
        admission = TrialAdmission(config, context.api, context.clock)
        admission.default_target = trial.target
        if isinstance(view := around.view, ShellView):
            admission.shell_slug = view.slug
            await stack.enter_async_context(in_background(view.lend_terminal(context, around.signalled)))
        daemon = await stack.enter_async_context(in_background(run_daemon(context, admission=admission)))
        client = await stack.enter_async_context(in_background(_send(trial.order, around)))
        guard = await stack.enter_async_context(in_background(_require_targets(context, plan)))
        tasks: list[asyncio.Future[Any]] = [daemon, client, guard]
        (first, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await first  # the daemon and the guard end only with an error
        return await client


async def _require_targets(context: DaemonContext, plan: Plan) -> None:
    """End the trial if a target fails before it has ever worked. A daemon would wait for it, but a person cannot."""
    targets = [context.targets[name] for job in plan.jobs if not job.left_out for name in job.targets]
    while targets := [each for each in targets if not each.leased]:
        for target in targets:
            if target.outage.error:
                raise UnavailableError(f"The target {target.name} cannot be used: {target.outage.error}")
        await asyncio.sleep(PACE.early)
    await asyncio.Event().wait()


async def _send(order: Order, around: Surroundings) -> int:
    async with open_session(around) as session:
        code = await session.submit(order)
        if order.detach and code == 0:  # the daemon ends with this process, so someone must wait
            return await session.wait(session.request, order.queue)
        return code


def _log_only_trouble(say: folders.Say) -> None:
    def show(_logger: object, _level: str, event: EventDict) -> NoReturn:
        name, traceback = event.pop("event"), event.pop("exception", "")
        if name not in TOLD_BY_THE_CLIENT:
            fields = (f"{key}={value}" for key, value in event.items())
            say(" ".join([f"the daemon reports {name}:", *fields]))
            for line in traceback.splitlines():
                say(line)
        raise structlog.DropEvent

    configure_logging(logging.WARNING)
    structlog.configure(processors=[structlog.processors.format_exc_info, show])


def _keep_loopback_off_proxies() -> None:
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ["no_proxy"] = f"{exempt},{HOST}" if exempt else HOST
