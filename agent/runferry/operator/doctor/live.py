"""`doctor --live`: real requests through the real GitHub to the real targets.

An App has no OIDC token, and admission has no door for it. So a person's token posts them, on a queue of
its own, to a daemon in this process whose policy admits only that person. The installed daemon sees none of it.
"""

import asyncio
import json
import re
import shutil
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp

from runferry.client.api import CallerApi
from runferry.client.caller import Caller, find_caller
from runferry.client.output.view import View
from runferry.client.request.compose import Order
from runferry.client.session import Session, Surroundings
from runferry.daemon.app import open_context, run_daemon
from runferry.daemon.cleanup.sweep import remove_all
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.transitions import stop_request
from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.event_loop import in_background, loop_time
from runferry.github import checks
from runferry.github.transport import Response, Transport, call_api, open_transport
from runferry.model.config.policy import RepoConfig
from runferry.model.config.sections import Config, KubernetesConfig
from runferry.model.data.origin import MANUAL
from runferry.model.data.state import Job, Request
from runferry.results.markdown import one_line
from runferry.targets.interface import Diagnosis

QUEUE_MINUTES = 10
WAIT_SECONDS = 120  # for anything but a wait in a cluster's queue
POLL_SECONDS = 0.25
RUN_FILE = "doctor.yml"
GREETING = "runferry doctor was here"
FIX = "If the cause is not clear from this, report it with these lines. They hold no secret."
SHOWN = 4
BODY_BYTES = 1000
_SECRET = re.compile(r'(?<=token":)\s*"[^"]*"?|(?<=[?&]token=)[^&"\s]+|\b(gh[a-z]|github_pat)_[\w.-]+')


class RoundTripError(RunferryError):
    """The round trip did not go as it should."""


def find_person(config: Config, env: Mapping[str, str], repository: str | None) -> Caller:
    repository = repository or next((name for name in config.repos if "*" not in name), None)
    if not repository or not config.repo_section(repository):
        raise InputError("--live needs a repository that the config lists: give --repo OWNER/NAME")
    tokens = {name: env[name] for name in ("GH_TOKEN", "GITHUB_TOKEN") if name in env}
    ours = {"GITHUB_API_URL": config.github.api_url, "RUNFERRY_APP_ID": str(config.github.app_id)}
    return find_caller(tokens | ours, repository)


async def diagnose(config: Config, person: Caller, image: str) -> AsyncIterator[Diagnosis]:
    """`image` is for Kubernetes targets without a `default_image`."""
    async with open_transport(config.github.ca_file) as transport:
        recorder = Recorder(transport)
        try:
            async for diagnosis in _round_trip(config, person, image, recorder):
                yield diagnosis
        except RunferryError as error:
            yield Diagnosis("round trip", "failure", f"{error}\n{recorder.transcript()}", FIX)


async def _round_trip(
    base: Config, person: Caller, image: str, transport: Transport
) -> AsyncIterator[Diagnosis]:
    login = (await _get(person, transport, "/user"))["login"]
    branch = (await _get(person, transport, f"/repos/{person.repository}"))["default_branch"]
    config, view = _own_config(base, person.repository, login), View()
    sent: list[Session] = []
    async with (
        _daemon(config, transport, sent) as (context, daemon),
        aiohttp.ClientSession() as unused_storage,
    ):
        api = CallerApi(person, transport, time.time, view.say)

        async def send(name: str, command: str, cancel: bool) -> Request:
            around = Surroundings({}, view, confirm_seconds=WAIT_SECONDS)
            session = Session(api, unused_storage, around)
            sent.append(session)
            order = Order(
                file=RUN_FILE,
                root=config.state_dir,
                queue=config.github.queue,
                text=_run_file(config, image, name, command),
                ref=branch,
                accept_seconds=WAIT_SECONDS,
            )
            return await _follow(context, daemon, session, order, around.signalled if cancel else None)

        passed = await send("doctor", f"echo {GREETING}", cancel=False)
        yield Diagnosis("request", "ok", f"{login} posted it on the queue {config.github.queue}")
        for job in passed.jobs:
            log = (await asyncio.to_thread(context.spool.tail, job, 4096)).data.decode(errors="replace")
            if not job.outcome or job.outcome.conclusion != "success" or GREETING not in log:
                raise RoundTripError(
                    f"The job on {job.target} did not pass: {job.outcome and job.outcome.reason}"
                )
            yield Diagnosis("job", "ok", f"It ran on {job.target} as {job.attempts[-1].native_id}")
        yield await _check("check", context, passed, "success")
        cancelled = await send("doctor-cancel", "sleep 240", cancel=True)
        yield await _check("cancel", context, cancelled, "cancelled")
        await _until(lambda: not context.record.requests, "the daemon to release the jobs")
    yield Diagnosis("clean-up", "ok", "No job or workspace is left on the targets")


async def _get(caller: Caller, transport: Transport, address: str) -> dict[str, str]:
    response = await call_api(transport, "GET", caller.api_url + address, caller.token)
    if response.status != 200:
        raise RoundTripError(f"GH_TOKEN must be a person's token that may write to {caller.repository}")
    return dict(response.json())


def _own_config(config: Config, repository: str, login: str) -> Config:
    policy = RepoConfig(targets=tuple(config.targets), events=(MANUAL,), actors=(login,))
    return config.model_copy(
        update={
            "state_dir": config.state_dir / "doctor",
            "github": config.github.model_copy(update={"queue": f"{config.github.queue[:33]}-doctor"}),
            "repos": {repository: policy},
            "storage": None,
        }
    )


def _run_file(config: Config, image: str, name: str, command: str) -> str:
    jobs = {}
    for number, (target, section) in enumerate(config.targets.items(), start=1):
        job = {"target": target, "run": command, "timeout-minutes": 5, "queue-timeout-minutes": QUEUE_MINUTES}
        if isinstance(section, KubernetesConfig) and not section.default_image:
            job["image"] = image
        jobs[f"target-{number}"] = job
    return json.dumps({"name": name, "jobs": jobs})


@asynccontextmanager
async def _daemon(
    config: Config, transport: Transport, sent: list[Session]
) -> AsyncIterator[tuple[DaemonContext, asyncio.Future[None]]]:
    """If the clean-up fails the state folder stays, and the next run takes up what this one left."""
    await asyncio.to_thread(config.state_dir.parent.mkdir, mode=0o700, parents=True, exist_ok=True)
    async with AsyncExitStack() as stack:
        context = await stack.enter_async_context(open_context(config, transport=transport))
        async with in_background(run_daemon(context)) as daemon:
            try:
                yield context, daemon
            finally:
                if not daemon.done():
                    await _clean_up(context)
                    await _leave_commit_unmarked(context, sent)
                    stack.push_async_callback(asyncio.to_thread, shutil.rmtree, config.state_dir, True)


async def _clean_up(context: DaemonContext) -> None:
    """End all jobs and remove all workspaces.

    The trip has an instance id of its own, so none is the installed daemon's.
    """
    # After an error, the daemon could still submit their jobs.
    for request in context.record.requests.values():
        stop_request(context, request, "The round trip was given up")
    with suppress(RoundTripError):
        await _until(lambda: all(job.phase == "done" for job in context.record.jobs()), "the jobs to end")
    deadline = loop_time() + WAIT_SECONDS
    for target in (each for each in context.targets.values() if each.leased):
        try:
            async with asyncio.timeout_at(deadline):
                for kind in ("job", "workspace"):
                    await remove_all(target.backend, kind)
        except TimeoutError:
            if left := await target.backend.leftovers():
                names = ", ".join(each.name for each in left)
                raise RoundTripError(f"{target.name} still has {names}") from None


async def _leave_commit_unmarked(context: DaemonContext, sent: list[Session]) -> None:
    """Turn the trip's cancelled and failed checks neutral. They bear its own queue's name, which nothing requires."""
    with suppress(RoundTripError):  # it would hide the error that ended the trip
        await _until(lambda: not context.record.requests, "the last checks to be written")
    for session in sent:
        if request := await context.record.find(session.request):
            rows: list[Request | Job] = [request, *request.jobs]
            for row in rows:
                if row.check.id and not (row.outcome and row.outcome.conclusion == "success"):
                    await checks.make_neutral(context.api, request.origin.repository, row.check.id)


async def _follow(
    context: DaemonContext,
    daemon: asyncio.Future[None],
    session: Session,
    order: Order,
    cancel: asyncio.Event | None,
) -> Request:
    """Submits it as `submit` does. With `cancel`, withdraws it once every target has its job."""

    def has_ended() -> bool:
        request = context.record.requests.get(session.request)
        if cancel and request and _is_on_the_targets(request):
            cancel.set()
        return client.done() or daemon.done()

    async with in_background(session.submit(order)) as client:
        await _until(has_ended, "the verdict", QUEUE_MINUTES * 60 + 3 * WAIT_SECONDS)
        await (daemon if daemon.done() else client)  # the daemon ends only with an error
    if request := await context.record.find(session.request):
        await _until(lambda: request.check.closed, "the verdict to reach GitHub")
        return request
    raise RoundTripError(f"The request {session.request} was never admitted")


def _is_on_the_targets(request: Request) -> bool:
    return request.stage != "admitted" and all(job.phase in ("queued", "running") for job in request.jobs)


async def _check(subject: str, context: DaemonContext, request: Request, expected: str) -> Diagnosis:
    if request.check.id is None:
        raise RoundTripError(f"The request {request.id} got no check")
    check = await context.api.get(request.origin.repository, f"/check-runs/{request.check.id}")
    if check["conclusion"] != expected:
        raise RoundTripError(
            f"The check should be {expected}, but is {check['conclusion'] or check['status']}"
        )
    return Diagnosis(subject, "ok", f"GitHub shows {expected}: {check['html_url']}")


async def _until(condition: Callable[[], bool], what: str, seconds: float = WAIT_SECONDS) -> None:
    deadline = loop_time() + seconds
    while not condition():
        if loop_time() > deadline:
            raise RoundTripError(f"Gave up after waiting {seconds:.0f} s for {what}")
        await asyncio.sleep(POLL_SECONDS)


class Recorder:
    """A transport that keeps the last calls. Of the headers, which carry tokens, it keeps only GitHub's request id."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._odd: deque[str] = deque(maxlen=SHOWN)
        self._latest: deque[str] = deque(maxlen=SHOWN)

    def transcript(self) -> str:
        """The last calls that failed; if none did, the last that brought news."""
        return "\n".join(self._odd or self._latest)

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        asked = f"> {method} {_shown(url.encode())} {_shown(body or b'')}".rstrip()
        try:
            response = await self._transport.send(method, url, headers, body)
        except UnavailableError as error:
            self._odd.append(f"{asked}\n< {error}")
            raise
        reference = response.headers.get("x-github-request-id", "no request id")
        exchange = f"{asked}\n< {response.status} ({reference}) {_shown(response.body)}"
        if response.status in (404, 422) and "/commits/refs/" in url:  # how a branch is told from a tag
            return response
        if response.status >= 400 or (url.endswith("/graphql") and b'"errors":' in response.body):
            self._odd.append(exchange)
        elif response.status != 304:
            self._latest.append(exchange)
        return response


def _shown(data: bytes) -> str:
    return one_line(_SECRET.sub("***", data.decode(errors="replace")), BODY_BYTES)
