"""A simulated scheduler, and the target that talks to it.

A job does what its variables say: SECONDS, EXIT, LINES (of output, spread over its run) and TESTS (pass or fail).
FAILING names those of its tests a, b and c that fail.
With FLAKY it fails in that many attempts of its workflow run.
BROKEN names the methods of the target that hang and then fail for it.
With SETUP a step exits with 75 before it starts, in every attempt.
With BLIP it exits with 75 in its first attempt. It runs on one of four nodes, of which some may be `unhealthy`.
ARTIFACT_SECONDS is how long its artifact takes. With SHARES it leaves files in RUNFERRY_SHARED.
OUTPUT and SUMMARY are what it writes to those files, and BUILT is its artifact `built`.
These three may hold {mark} and {secret}.
"""

import asyncio
import contextlib
import itertools
import math
import tarfile
from dataclasses import dataclass, field, replace

from runferry.errors import UnavailableError
from runferry.model.data.marks import job_id_of
from runferry.model.data.outcome import Outcome
from runferry.model.data.step_files import StepFiles, parse_step_files
from runferry.targets.batch.endings import FAULTS
from runferry.targets.batch.steps import observe_step
from runferry.targets.health_check import blame_nodes
from runferry.targets.interface import (
    GO_AHEAD_SECONDS,
    TOO_LATE,
    Accepted,
    Deferred,
    Failed,
    FileFacts,
    LeaseHeldError,
    Leftover,
    LogPiece,
    LogRead,
    Observation,
    Refused,
    Traces,
)
from runferry.targets.workspace.markers import End, Markers, Part
from tests.support.simulation import children
from tests.support.simulation.virtual_time import moment

NODES = ("n1", "n2", "n3", "n4")
REPORTS = {
    "pass": b'<testsuite><testcase name="a"/></testsuite>',
    "fail": b'<testsuite><testcase name="a"><failure message="no"/></testcase></testsuite>',
}


def _report(env):
    if "FAILING" not in env:
        return REPORTS.get(env.get("TESTS"))
    cases = (
        f'<testcase name="{name}">{"<failure/>" * (name in env["FAILING"])}</testcase>' for name in "abc"
    )
    return f"<testsuite>{''.join(cases)}</testsuite>".encode()


@dataclass
class Run:
    """One submit that the scheduler took."""

    mark: str
    native_id: str
    env: dict
    submitted_at: float
    starts_at: float
    secret: str = ""
    fate: str = (
        "own"  # or node-fail, preempt, requeue, vanish, unhealthy, blip; for a step, no-launch or setup
    )
    node: str = NODES[0]
    cancelled_at: float = math.inf  # when a cancel takes effect
    downloaded: dict = field(default_factory=dict)  # path -> (mode, content)
    image_id: str | None = None
    workspace: str = ""  # the mark of the run in whose folder it works
    resets: tuple | None = None  # to whose files that folder is reset first, and after which failed try
    children: list | None = None  # see children.py
    swept: bool = False
    released: bool = False
    trimmed: bool = False
    gate_at: float = math.inf  # when it gets its nodes, if it then waits for the go-ahead
    broken: dict = field(default_factory=dict)  # method -> until when it fails for this run alone

    @property
    def seconds(self):
        return float(self.env.get("SECONDS", 1))

    @property
    def ends_at(self):
        gives_up_at = self.gate_at + GO_AHEAD_SECONDS if self.starts_at == math.inf else math.inf
        return min(self.starts_at + self.seconds, self.cancelled_at, gives_up_at)

    def latest_start(self, now):
        """Slurm reports only that one."""
        restarts_at = self.starts_at + 0.7 * self.seconds
        return restarts_at if self.fate == "requeue" and restarts_at <= now else self.starts_at

    @property
    def was_cancelled(self):
        return self.cancelled_at < self.starts_at + self.seconds

    @property
    def exitcode(self):
        is_flaky = int(self.env.get("GITHUB_RUN_ATTEMPT") or 1) <= int(self.env.get("FLAKY", 0))
        return {"blip": 75, "no-launch": 75, "setup": 75, "unhealthy": 1}.get(self.fate) or int(
            self.env.get("EXIT", is_flaky)
        )

    @property
    def passes(self):
        is_whole = self.fate in ("own", "requeue") and not self.was_cancelled
        is_spoilt = any(child.spoils_pass for child in children.submitted_by(self))
        return is_whole and self.exitcode == 0 and self.env.get("TESTS") != "fail" and not is_spoilt

    @property
    def has_started(self):
        return self.starts_at < self.ends_at

    @property
    def may_run_again(self):
        return self.fate in ("node-fail", "preempt", "unhealthy", "blip", "no-launch", "setup")

    def written(self, variable):
        return (
            self.env.get(variable, "").replace("{mark}", self.mark).replace("{secret}", self.secret).encode()
        )

    def line_count(self, now):
        if self.starts_at == math.inf:
            return 0
        share = (min(now, self.ends_at) - self.starts_at) / self.seconds
        return max(0, math.floor(int(self.env.get("LINES", 0)) * share + 1e-6))

    def line(self, number):
        return f"{self.mark} line {number} {self.secret}\n".encode()

    def observe(self, now):
        if now >= self.ends_at:
            started_at = self.latest_start(self.ends_at) if self.has_started else None
            outcome = self._outcome()
            seen = Observation(
                "ended", outcome.state, "", started_at, self.ends_at, outcome, nodes=[self.node]
            )
            is_unhealthy = self.fate == "unhealthy" and started_at
            return blame_nodes(seen, {self.node: f"ECC errors {self.secret}"} if is_unhealthy else {})
        if self.gate_at <= now < self.starts_at:
            return Observation("running", "RUNNING")
        is_requeued = self.fate == "requeue" and 0.3 < (now - self.starts_at) / self.seconds < 0.7
        if now < self.starts_at or is_requeued:
            return Observation("queued", "PENDING", "Resources")
        return Observation("running", "RUNNING", started_at=self.latest_start(now))

    def _outcome(self):
        if self.was_cancelled:
            return Outcome(conclusion="cancelled", reason="Cancelled", state="CANCELLED")
        if self.starts_at == math.inf:
            return Outcome(conclusion="failure", cause="job", reason="No go-ahead came", state="FAILED")
        if self.fate == "node-fail":
            return Outcome(conclusion="failure", cause="cluster", reason="A node failed", state="NODE_FAIL")
        if self.fate == "preempt":
            return FAULTS["preempted"]
        if self.fate == "vanish":
            return Outcome(conclusion="failure", cause="lost", reason="The scheduler no longer knows it")
        if self.exitcode:
            reason = f"Exited with {self.exitcode} {self.secret}"
            return Outcome(
                conclusion="failure", cause="job", reason=reason, state="FAILED", exitcode=self.exitcode
            )
        return Outcome(conclusion="success", state="COMPLETED", exitcode=0)


class Allocation(Run):
    """It runs two steps at a time, and ends when it is cancelled, fails, or has been idle for five minutes."""

    def __init__(self, run, now):
        super().__init__(**vars(run))
        self.steps, self._now = [], now
        self.fate = "own" if self.fate == "requeue" else self.fate
        self.env = {"SECONDS": 1e6 if self.fate == "own" else 6}

    @property
    def idle_at(self):
        busy_until = self.starts_at
        for step in self.steps:
            if step.submitted_at < busy_until + 300:
                busy_until = max(busy_until, step.own_end)
        return busy_until + 300

    @property
    def ends_at(self):
        return min(super().ends_at, self.idle_at)

    @property
    def cuts_steps_at(self):
        """A preemption has a grace time, in which the steps save their work and exit with 0."""
        return min(self.ends_at, self.starts_at + 3) if self.fate == "preempt" else self.ends_at

    def observe(self, now):
        is_preempted = self.cuts_steps_at < min(now, self.ends_at)
        return replace(super().observe(now), preempted_at=self.cuts_steps_at if is_preempted else None)

    def fail_now(self):
        self.fate, self.env = "node-fail", {"SECONDS": self._now() - self.starts_at}


class Step(Run):
    """It only leaves markers. The product's own rules judge those, as they do on Slurm."""

    def __init__(self, run, allocation, launches):
        fate = "setup" if "SETUP" in run.env else "own" if launches else "no-launch"
        super().__init__(**vars(run) | {"fate": fate})
        self.allocation = allocation
        room_at = sorted(step.own_end for step in allocation.steps)[-2:-1]
        self.starts_at = max(self.submitted_at + 0.1, allocation.starts_at, *room_at)
        allocation.steps.append(self)

    @property
    def own_end(self):
        return super().ends_at

    @property
    def ends_at(self):
        return min(self.own_end, self.allocation.cuts_steps_at)

    @property
    def was_cut(self):
        """One that ends at the very moment of a preemption may have ended because of it."""
        return (
            self.ends_at < self.own_end
            or self.own_end == self.allocation.cuts_steps_at < self.allocation.ends_at
        )

    @property
    def passes(self):
        return super().passes and not self.was_cut

    @property
    def may_run_again(self):
        if not self.was_cut:
            return super().may_run_again
        return self.allocation.may_run_again or not self.has_started

    @property
    def has_started(self):
        return self.starts_at < self.ends_at and self.fate not in ("no-launch", "setup")

    def line_count(self, now):
        return super().line_count(now) if self.has_started else 0

    def _markers(self, now):
        part = Part(0, self.starts_at if self.has_started and now >= self.starts_at else None)
        faults = {}
        if now >= self.ends_at and not self.was_cut:
            part.end = End(143 if self.was_cancelled else self.exitcode, self.was_cancelled, 0, self.ends_at)
            faults = {(0, 0): "unlaunched"} if self.fate == "no-launch" and not self.was_cancelled else {}
        elif now >= self.ends_at and self.has_started and self.ends_at < self.allocation.ends_at:
            part.end = End(0, False, 0, self.ends_at)  # so that only its allocation tells of the preemption
        elif now >= self.ends_at and self.has_started and self.allocation.was_cancelled:
            part.end = End(143, True, 0, self.ends_at)
        return Markers({0: part}, faults=faults)

    def judge(self, handle, allocation, now):
        """`allocation` is the one in which the daemon believes it to be."""
        seen = observe_step(handle, self._markers(now), allocation.observe(now))
        if seen.phase != "ended" or not seen.started_at or not seen.outcome.cause:
            return seen
        is_blamed = self.fate == "unhealthy" and seen.outcome.cause == "job"
        evidence = {self.node: f"ECC errors {self.secret}"} if is_blamed else {}
        return blame_nodes(replace(seen, nodes=[self.node]), evidence)


class Cluster:
    """Outlives the daemon. `chance(name)` says whether a fault of that name strikes now."""

    def __init__(self, now, chance=lambda fault: False):
        self.now, self.chance = now, chance
        self.runs = []
        self.gated = []  # runs that have had no go-ahead, and so have run nothing
        self.by_mark = {}
        self.shared = set()  # the requests that have a shared folder
        self.images = {}  # the digests that jobs can learn, by tag
        self.calls = []  # (time, method)
        self.is_down = False
        self.unhealthy = set()  # the nodes that fail the health check
        self.keeps_workspaces = False  # whether ended runs leave a trace, as on Slurm
        self.answer = None  # to every submit, in place of taking the job
        self.queue_seconds = 0.5
        self.job_user = None  # default: one for each target
        self.probed = ""  # what else the probe of the jobs' access prints
        self.lease = ("", 0)
        self.keeps, self.kept = False, {}  # whether it keeps artifacts, and their files by archive
        self.staged = set()  # (request, archive)
        self.stage_seconds = {}  # by request
        self._ids = itertools.cycle(range(1, 8))  # they are soon reused

    def take(self, mark, env, secret=""):
        fate = next(
            (fate for fate in ("node-fail", "preempt", "requeue", "vanish") if self.chance(fate)), "own"
        )
        run = Run(mark, str(next(self._ids)), env, self.now(), self.now() + self.queue_seconds, secret, fate)
        for method in env.get("BROKEN", "").split():
            run.broken[method] = math.inf
        for method in ("find", "observe", "read_logs", "cancel", "collect", "release"):
            if self.chance("broken-job"):
                run.broken[method] = self.now() + 45
        if self.chance("never-released"):
            run.broken["release"] = math.inf
        self.runs.append(run)
        self.by_mark[mark] = run
        return run

    def place(self, run, launch):
        """On the first node that the launch does not avoid."""
        run.node = next(node for avoid in (*launch.avoid, ()) for node in NODES if node not in avoid)
        if isinstance(run, Step):
            run.node = run.allocation.node
        if run.fate != "own" or isinstance(run, Allocation):
            return
        if run.node in self.unhealthy:
            run.fate = "unhealthy"
        elif run.env.get("BLIP") and sum(job_id_of(mark) == launch.spec.id for mark in self.by_mark) == 1:
            run.fate = "blip"

    def live(self):
        submitted = [child for run in self.runs for child in children.submitted_by(run, self.now())]
        return [run for run in (*self.runs, *submitted) if self.now() < run.ends_at]

    def cancel(self, run):
        run.cancelled_at = min(run.cancelled_at, self.now() + (8 if self.chance("slow-cancel") else 0.2))


def _files_in(archive):
    with tarfile.open(archive) as tar:
        files = [member for member in tar if member.isreg()]
        return [(file.name.partition("/")[2], (file.mode, tar.extractfile(file).read())) for file in files]


class SimulatedTarget:
    def __init__(self, cluster, site):
        self._cluster, self._site = cluster, site

    async def _call(self, name, effect):
        cluster = self._cluster
        moment()
        cluster.calls.append((cluster.now(), name))
        await asyncio.sleep(0.01)
        if cluster.is_down or cluster.chance("silence"):
            raise UnavailableError("The scheduler does not answer")
        result = effect()
        await asyncio.sleep(0.01)
        moment()
        if cluster.chance("lost-answer"):
            raise UnavailableError("The scheduler's answer was lost")
        return result

    def _is_broken(self, method, mark):
        run = self._cluster.by_mark.get(mark)
        return run is not None and self._cluster.now() < run.broken.get(method, 0)

    async def _each(self, method, handles, answer, may_omit=True):
        """A plural call. A scheduler may leave any job out of an answer, and a broken one takes a second."""
        cluster = self._cluster
        broken = {h.mark: Failed("Input/output error") for h in handles if self._is_broken(method, h.mark)}
        if broken:
            await asyncio.sleep(1)

        def answers():
            asked = [
                h for h in handles if h.mark not in broken and not (may_omit and cluster.chance("left-out"))
            ]
            return {h.mark: each for h in asked if (each := answer(h, cluster.by_mark.get(h.mark)))}

        return await self._call(method, answers) | broken

    async def serve(self):
        await asyncio.Event().wait()

    async def run_as_job_user(self, script):
        return await self._call(
            "run_as_job_user", lambda: f"{self._cluster.job_user or self._site.name}\n{self._cluster.probed}"
        )

    async def hold_lease(self, holder, seconds):
        def hold():
            other, until = self._cluster.lease
            if other != holder and until > self._cluster.now():
                raise LeaseHeldError(other)
            self._cluster.lease = (holder, self._cluster.now() + seconds)

        await self._call("hold_lease", hold)

    async def stage(self, request_id, archive):
        cluster = self._cluster
        await asyncio.sleep(cluster.stage_seconds.get(request_id, 20 * cluster.chance("slow-source")))
        await self._call("stage", lambda: cluster.staged.add((request_id, archive)))

    async def stage_source(self, request_id, source):
        await self.stage(request_id, source.paths.archive)

    async def trim(self, request_id, passed):
        def trim():
            self._cluster.staged -= {each for each in self._cluster.staged if each[0] == request_id}
            # A restored record may name a submit that never arrived. Real targets then find no folder.
            for mark in {handle.mark for handle in passed} & self._cluster.by_mark.keys():
                self._cluster.by_mark[mark].trimmed = True

        await self._call("trim", trim)

    async def submit(self, launches):
        cluster = self._cluster

        def take(launch):
            if cluster.answer or cluster.chance("submit-limit"):
                return cluster.answer or Deferred("The submit limit is reached")
            if launch.spec.checkout and (launch.request_id, launch.source) not in cluster.staged:
                return Refused("The source is missing")
            if not cluster.staged >= {(launch.request_id, archive) for archive in launch.downloads}:
                return Refused("A download is missing")
            cluster.shared.add(launch.shared_owner)
            run = cluster.take(launch.mark, launch.spec.env, launch.secrets.get("TOKEN", ""))
            if launch.within or launch.spec.is_allocation:
                run = (
                    Step(run, cluster.by_mark[launch.within.mark], not cluster.chance("no-launch"))
                    if launch.within
                    else Allocation(run, cluster.now)
                )
                cluster.runs[-1] = cluster.by_mark[run.mark] = run
            cluster.place(run, launch)
            run.workspace = launch.spec.workspace_at or run.mark
            run.resets = launch.spec.restores and (launch.spec.restores, launch.spec.restores_after)
            run.image_id = cluster.images.get(launch.spec.image)
            if launch.spec.other_targets:
                run.gate_at, run.starts_at = run.starts_at, math.inf
                cluster.gated.append(cluster.runs.pop())
            run.downloaded = dict(
                itertools.chain(*(cluster.kept.get(each) or _files_in(each) for each in launch.downloads))
            )
            return None if cluster.chance("submit-timeout") else Accepted(run.native_id)

        answers = await self._call("submit", lambda: {launch.mark: take(launch) for launch in launches})
        return {mark: answer for mark, answer in answers.items() if answer}

    async def find(self, handles):
        def look(handle, run):
            if run is None:
                return Deferred("It was never queued")
            return Accepted(run.native_id, has_go_ahead=handle.is_candidate and run.starts_at < math.inf)

        return await self._each("find", handles, look, may_omit=False)

    async def go_ahead(self, handles):
        cluster = self._cluster

        def let_run(handle, run):
            if run.starts_at == math.inf and cluster.now() < run.ends_at:
                run.starts_at = cluster.now()
                cluster.gated.remove(run)
                cluster.runs.append(run)
            return TOO_LATE if run.starts_at == math.inf else handle.as_accepted

        return await self._each("go_ahead", handles, let_run)

    async def observe(self, handles):
        def look(handle, run):
            now, within = self._cluster.now(), handle.attempt.within
            script = (
                run.judge(handle, self._cluster.by_mark[within.mark], now) if within else run.observe(now)
            )
            return children.observe(handle, run, script, now)

        return await self._each("observe", handles, look)

    async def read_logs(self, handles):
        return await self._each("read_logs", handles, self._read)

    def _read(self, handle, run):
        now, cursor = self._cluster.now(), handle.attempt.log_cursor
        if now >= (run.gate_at if handle.is_candidate else run.ends_at) and not handle.attempt.outcome:
            self._site.wake()
        first, skip, written = cursor.get("line", 0), cursor.get("byte", 0), run.line_count(now)
        if handle.only_log_end and written - first > 5000:
            skipped = (written - 5000 - first) * len(run.line(first))
            data = b"".join(map(run.line, range(written - 5000, written)))
            return LogRead([LogPiece("", data, skipped)], {"line": written})
        if first < written and not skip and self._cluster.chance("split-line"):
            cut = len(run.line(first)) - 6  # inside the secret
            return LogRead([LogPiece("", run.line(first)[:cut])], {"line": first, "byte": cut}, more=True)
        data = b"".join(map(run.line, range(first, written)))[skip:]
        return LogRead([LogPiece("", data)] if data else [], {"line": written} if data else cursor)

    async def cancel(self, handles):
        return await self._each("cancel", handles, lambda _, run: self._cluster.cancel(run))

    async def collect(self, handle, globs, sink):
        async def content(data, chunks=1):
            yield data
            for _ in range(chunks - 1):
                await asyncio.sleep(0.5)
                yield data

        if self._is_broken("collect", handle.mark):
            await asyncio.sleep(10)
            raise UnavailableError("Input/output error")
        report = await self._call("collect", lambda: _report(handle.spec.env))
        if "big.bin" in globs:
            await sink("big.bin", content(bytes(100_000), 2 * int(handle.spec.env["ARTIFACT_SECONDS"])))
        elif "built" in globs:
            await sink(
                "built", content(self._cluster.by_mark[handle.mark].written("BUILT")), FileFacts(0o750)
            )
        elif report:
            await sink("report.xml", content(report))
        return []

    async def keep_artifacts(self, handle, archive):
        """What it keeps claims to be large, so that the daemon's copy comes after the verdict."""
        cluster = self._cluster
        if "built" not in handle.spec.artifacts or not (cluster.keeps or cluster.chance("keep-artifacts")):
            return {}

        def keep():
            name = f"{handle.spec.slug}/" * bool(handle.spec.matrix) + "built"
            cluster.kept[archive] = [(name, (0o750, cluster.by_mark[handle.mark].written("BUILT")))]
            cluster.staged.add((handle.request_id, archive))
            return {"built": 1 << 30}

        return await self._call("keep_artifacts", keep)

    async def read_step_files(self, handle):
        run = self._cluster.by_mark.get(handle.mark)
        if run is None or not run.env.keys() & {"OUTPUT", "SUMMARY"}:
            return StepFiles()
        mask = (await self._site.masking(handle.mark)).mask_text
        return await self._call(
            "read_step_files", lambda: parse_step_files(run.written("OUTPUT"), run.written("SUMMARY"), mask)
        )

    async def release(self, handles):
        return await self._each("release", handles, lambda _, run: setattr(run, "released", True), False)

    async def read_traces(self, handle):
        run = self._cluster.by_mark[handle.mark]
        return Traces(run.image_id, "SHARES" in run.env, run.workspace)

    async def is_workspace_whole(self, mark):
        owner = self._cluster.by_mark[self._cluster.by_mark[mark].workspace]
        return await self._call("is_workspace_whole", lambda: not owner.trimmed)

    async def identify_image(self, image, logins):
        return self._cluster.images.get(image) if logins is not None else None

    async def find_shared(self, request_id):
        return await self._call("find_shared", lambda: request_id in self._cluster.shared)

    def open_caches(self):
        return contextlib.nullcontext()

    async def count_nodes(self):
        return await self._call("count_nodes", lambda: len(NODES))

    async def leftovers(self):
        ours = f"rf-{self._site.instance}-"
        cluster = self._cluster

        def listed():
            every = cluster.by_mark.values()
            live = [run for run in every if cluster.now() < run.ends_at]
            kinds = {"job": live, "workspace": every if cluster.keeps_workspaces else []}
            return [
                Leftover(kind, f"{kind} {run.mark}" if kind == "workspace" else run.mark, run.mark)
                for kind, runs in kinds.items()
                for run in runs
                if run.mark.startswith(ours)
            ]

        return await self._call("leftovers", listed)

    async def remove(self, leftovers):
        def remove():
            for run in (
                self._cluster.by_mark[leftover.mark] for leftover in leftovers if leftover.kind == "job"
            ):
                run.swept = self._cluster.now() < run.ends_at
                self._cluster.cancel(run)

        await self._call("remove", remove)
        return {}
