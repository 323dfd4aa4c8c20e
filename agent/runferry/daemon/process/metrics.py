"""Prometheus `/metrics` and `/healthz`. Imported only when they are configured."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runferry.daemon.cleanup.state_folder import DISK
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.process.status_report import quotas_left, troubles
from runferry.daemon.verdict.bad_nodes import avoided_on
from runferry.errors import InputError
from runferry.model.config.sections import MonitoringConfig
from runferry.store.control import DRAIN

log = structlog.get_logger()

LIVE_PHASES = ("waiting", "submitting", "queued", "running", "ending")
SERVICES = ("github", "installations", "oidc", "queue", "record", "storage")


@asynccontextmanager
async def serving(context: DaemonContext, config: MonitoringConfig) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(_Figures(context))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def healthz(_: web.Request) -> web.Response:
        """Fail only for the daemon's own faults, since a restart would not bring a cluster back."""
        problems = [f"The loop {name} is stuck" for name in context.status.stuck_loops]
        problems += [context.admission_blockers[DISK]] if DISK in context.admission_blockers else []
        return web.Response(text="\n".join(problems or ["ok"]) + "\n", status=503 if problems else 200)

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, config.host, config.port).start()
        except OSError as error:
            raise InputError(f"monitoring: cannot listen on {config.host}:{config.port}: {error}") from None
        log.info("monitoring.started", host=config.host, port=runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


class _Figures(Collector):
    """The daemon's metrics. They are read from the record at each scrape, so that no counter can drift from it."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context

    def collect(self) -> Iterator[Metric]:
        yield from self._work()
        yield from self._health()

    def _work(self) -> Iterator[Metric]:
        context, now = self._context, self._context.clock()
        jobs = Counter({(target, phase): 0 for target in context.targets for phase in LIVE_PHASES})
        gpus = Counter({(target,): 0 for target in context.targets})
        waits = {(target,): 0.0 for target in context.targets}
        for job in context.record.jobs():
            if job.phase != "done" and not job.spec.is_allocation:
                jobs[job.target, job.phase] += 1
            if job.phase == "running":
                gpus[job.target,] += 0 if job.spec.allocation else job.demand.gpus or 0
            elif job.phase in ("waiting", "submitting", "queued"):
                waits[job.target,] = max(waits.get((job.target,), 0), job.queued_seconds(now))
        requests = context.record.requests.values()
        unsent = [
            now - each.ended_at
            for each in requests
            if each.ended_at and each.intent.deployment and not each.check.closed
        ]
        yield _single("requests_open", "Requests with work left.", len(requests))
        yield _gauge("jobs", "Unfinished jobs.", "target phase", jobs)
        yield _gauge("gpus_running", "GPUs that running jobs asked for.", "target", gpus)
        yield _gauge("longest_wait_seconds", "Of a job that is ready to run.", "target", waits)
        yield _single("verdict_delay_seconds", "Of the oldest unsent verdict.", max(unsent, default=0))
        yield _counter("jobs_finished", "Finished jobs.", "target conclusion cause", context.status.finished)
        yield _counter("requests_refused", "Refused requests.", "", {(): context.status.refused})

    def _health(self) -> Iterator[Metric]:
        context = self._context
        down = {(each.service, each.name) for each in troubles(context)}
        targets = {(name,): ("target", name) not in down for name in context.targets}
        services = {(name,): all(service != name for service, _ in down) for name in SERVICES}
        holds = {(reason,): reason in context.admission_blockers for reason in (DRAIN, DISK)}
        budgets = {(str(each.installation), each.resource): each for each in quotas_left(context)}
        left = {labels: each.remaining / max(each.limit, 1) for labels, each in budgets.items()}
        avoided = {(target, node): 1 for target in context.targets for node in avoided_on(context, target)}
        yield _gauge("node_avoided", "1 for each node that jobs keep away from.", "target node", avoided)
        yield _gauge("target_up", "1 while the target answers.", "target", targets)
        drained = {(name,): bool(target.drained) for name, target in context.targets.items()}
        yield _gauge("target_drained", "1 while the operator holds its jobs.", "target", drained)
        yield _single("config_rejected", "1 if the last reload failed.", bool(context.status.rejected_reload))
        yield _gauge("service_up", "1 while the service answers.", "service", services)
        yield _gauge("admission_held", "1 while no request is admitted.", "reason", holds)
        yield _gauge("github_quota_left_ratio", "Of the hourly quota.", "installation resource", left)
        yield _single("repositories_missing", "Listed, and without the App.", len(context.status.missing))
        yield _single("loops_stuck", "Loops that make no progress.", len(context.status.stuck_loops))


def _single(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"runferry_{name}", meaning, value)


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"runferry_{name}", meaning, labels=labels.split()), values)


def _counter(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"runferry_{name}", meaning, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
