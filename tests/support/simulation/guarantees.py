"""The six guarantees, judged from outside: by what the cluster ran and what GitHub shows."""

import math
from collections import Counter, defaultdict
from itertools import pairwise

from runferry.model.data.marks import job_id_of
from runferry.model.protocol.reply import decode_reply
from tests.support.simulation import allocations, handover, names, reuse
from tests.support.simulation.world import SECRET


class BrokenError(AssertionError):
    def __init__(self, guarantee, detail):
        super().__init__(f"{guarantee}: {detail}")
        self.guarantee = guarantee


def require(holds, guarantee, detail):
    if not holds:
        raise BrokenError(guarantee, detail)


class Judge:
    """Made before the story begins, since some guarantees are about what was true at a moment."""

    def __init__(self, world):
        self._world = world
        self._early = []
        self._leaks = []
        self._required = names.RequiredCheck(world)
        world.github.check_listeners.append(self._see)

    def _see(self, check):
        shown = f"{check.title} {check.summary} {check.text} {decode_reply(check.text)}"
        if SECRET[:8] in shown:
            self._leaks.append(check.name)
        if check.status == "completed" and check.title != "Duplicate":
            request_id, _, job_id = check.external_id.partition("/")
            live = [job_id_of(run.mark) for each in self._world.all_clusters for run in each.live()]
            self._early.append((request_id, job_id, live))

    def judge(self):
        requests = {request.id: request for request in self._world.stored()}
        runs = defaultdict(list)
        clusters = self._world.all_clusters
        for run in sorted((run for each in clusters for run in each.runs), key=lambda run: run.submitted_at):
            runs[job_id_of(run.mark)].append(run)
        for job_id, its_runs in runs.items():
            earlier = its_runs[:-1]
            require(all(run.may_run_again for run in earlier), "once", f"{job_id} ran {len(its_runs)} times")
        self._judge_approvals()
        self._judge_locks()
        self._judge_what_is_left(requests)
        for posted in self._world.posted:
            self._judge_arrival(posted, requests.get(posted.id))
            for flaw in (
                allocations.flaws(self._world, posted, requests[posted.id]) if posted.id in requests else ()
            ):
                raise BrokenError(*flaw)
            for job in requests[posted.id].jobs if posted.id in requests else ():
                if posted.jobs[job.spec.name].reused_from:
                    require(not runs[job.id], "once", f"{job.id} was carried over, and ran too")
                    self._judge_job(posted, job, runs[self._judge_carried(posted, job, requests).id])
                else:
                    self._judge_job(posted, job, runs[job.id])
                    self._judge_handover(job, requests[posted.id], runs)
        self._judge_secrets()
        for flaw in self._required.flaws(requests):
            raise BrokenError(*flaw)

    def _judge_approvals(self):
        for run in self._world.cluster.runs:
            if approved := run.env.get("APPROVED"):
                sha = self._world.github.repo.commits[run.env["GITHUB_SHA"]].parents[1].sha  # of the merge
                require(sha == approved, "no unapproved commit runs", f"{sha} ran, with {approved} approved")

    def _judge_locks(self):
        """A job holds its lock from its first submit to the end of its last attempt."""
        held = defaultdict(dict)  # lock -> job -> (from, until)
        for run in self._world.cluster.runs:
            if lock := run.env.get("LOCK"):
                job_id = job_id_of(run.mark)
                since, _ = held[lock].get(job_id, (run.submitted_at, None))
                held[lock][job_id] = (since, run.ends_at)
        for lock, spans in held.items():
            for (one, (_, until)), (other, (since, _)) in pairwise(spans.items()):
                require(until <= since, "one holder of a lock", f"{one} and {other} both had {lock}")

    def _judge_arrival(self, posted, request):
        arrives = "a verdict always arrives"
        if request is None:
            require(posted.was_cancelled or posted.has_ended, arrives, f"{posted.id} got no answer")
            return
        # Under the limit on new content, a withdrawal is the last status.
        is_withdrawn = request.stop and any(each.state == "inactive" for each in posted.deployment.statuses)
        require(posted.has_ended or is_withdrawn, arrives, f"{posted.id} has no final status")
        require(request.closed_at, arrives, f"{posted.id} is still open")
        counts = Counter(check.name for check in posted.checks)
        require(max(counts.values()) == 1, "once", f"there are twins among {counts}")
        for check in posted.checks:
            require(check.status == "completed", arrives, f"{check.name} was left open")
            require(len(check.annotations) <= 1, "once", f"{check.name} has doubled annotations")
        is_green = posted.summary.conclusion == "success"
        require(is_green == (posted.answer.state == "success"), arrives, "status and check disagree")
        all_passed = all(job.outcome.conclusion in ("success", "skipped") for job in request.jobs)
        require(all_passed or not is_green, "no false green", f"{posted.id} is green")
        may_be_red = not all_passed or posted.was_cancelled or request.intent.check_name == names.NAME
        require(is_green or may_be_red, arrives, f"{posted.id} is wrongly red")

    def _judge_carried(self, posted, job, requests):
        """Returns the job whose pass it shows, which must have run the same code."""
        same_code = "no pass is carried to other code"
        self._world.struck["carried"] += 1
        source_id = posted.jobs[job.spec.name].reused_from
        [source] = [each for each in self._world.posted if each.id == source_id]
        [passed] = [each for each in requests[source_id].jobs if each.spec.name == job.spec.name]
        if job.spec.reuse:
            self._world.struck["reused"] += 1
            is_same = reuse.files_of(source, job.spec.key) == reuse.files_of(posted, job.spec.key)
            require(is_same, same_code, f"{job.id} passed on other files")
            return passed
        sent = [requests[each.id].intent.submission for each in (source, posted)]
        require(source.ci_job.run is posted.ci_job.run, same_code, f"{job.id} is from another workflow run")
        require(
            (sent[0].files, sent[0].vars) == (sent[1].files, sent[1].vars),
            same_code,
            f"{job.id} passed with other files or vars",
        )
        upstream = [each.spec.name for each in requests[posted.id].jobs if each.spec.key in job.spec.needs]
        require(
            job.spec.condition == "success" and all(posted.jobs[name].reused_from for name in upstream),
            same_code,
            f"{job.id} passed after another run of what it needs",
        )
        return passed

    def _judge_handover(self, job, request, runs):
        for giver in (each for each in request.jobs if each.spec.name == job.spec.continues):
            self._world.struck["continued"] += len(runs[job.id])
            made = runs[giver.reused_from.job_id if giver.reused_from else giver.id]
            is_there = all(run.workspace == made[-1].workspace for run in runs[job.id])
            require(is_there, "a job gets what its needs made", f"{job.id} ran in another folder")
        givers = [
            (each, runs[each.reused_from.job_id if each.reused_from else each.id])
            for each in request.jobs
            if each.spec.key in job.spec.download
        ]
        if givers:
            self._world.struck["handed-over"] += len(runs[job.id])
            wrong = list(handover.mistakes(job, runs[job.id], givers))
            require(not wrong, "a job gets what its needs made", wrong)

    def _judge_job(self, posted, job, runs):
        shown = {check.conclusion for check in posted.checks if check.external_id.endswith(f"/{job.id}")}
        shown.add(posted.jobs[job.spec.name].conclusion)
        require(len(shown) == 1, "a verdict always arrives", f"{job.id} is shown as {shown}")
        passed = bool(runs) and runs[-1].passes
        require(passed or shown != {"success"}, "no false green", f"{job.id} is green")
        require(
            not passed or shown == {"success"}, "a verdict always arrives", f"{job.id} is wrongly {shown}"
        )
        require(
            all(run.released or run.broken.get("release") == math.inf for run in runs),
            "nothing outlives its run",
            f"{job.id} was not released",
        )
        require(not any(run.swept for run in runs), "nothing outlives its run", f"{job.id} was swept")

        path = self._world.folder / "state" / "requests" / posted.id / "jobs" / job.id / "log.txt"
        stored = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        lines = [line for line in stored if not line.startswith(b"[runferry]")]
        written = [run.line(number) for run in runs for number in range(run.line_count(self._world.now()))]
        require(
            not any(SECRET[:8].encode() in line for line in lines), "only its own", "a log holds the secret"
        )
        masked = [line.replace(SECRET.encode(), b"***") for line in written]
        require(
            lines == masked, "a restart disturbs nothing", f"{job.id} wrote {masked}, and its log is {lines}"
        )

    def _judge_what_is_left(self, requests):
        outlives = "nothing outlives its run"
        runs = [run for each in self._world.all_clusters for run in (*each.live(), *each.gated)]
        left = [run.mark for run in runs if run.mark.startswith("rf-") and self._world.now() < run.ends_at]
        require(not left, outlives, f"{left} still run")
        others = [run for run in self._world.cluster.runs if not run.mark.startswith("rf-")]
        require(not any(run.was_cancelled for run in others), outlives, "someone else's job was cancelled")
        for request_id, job_id, live in self._early:
            if request_id not in requests:  # a refusal's check
                continue
            concerned = [job_id] if job_id else [job.id for job in requests[request_id].jobs_and_allocations]
            require(not set(concerned) & set(live), outlives, f"a verdict came while {concerned} still ran")

    def _judge_secrets(self):
        require(not self._leaks, "only its own", f"{self._leaks} showed the secret")
        require(SECRET[:8] not in repr(self._world.events), "only its own", "the daemon logged the secret")
        for path in (self._world.folder / "state").rglob("*"):
            if path.is_file():
                require(
                    SECRET[:8].encode() not in path.read_bytes(),
                    "only its own",
                    f"{path.name} holds the secret",
                )
