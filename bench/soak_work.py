"""The soak's jobs, and the judgement of them from outside: by their own notes, GitHub, storage and the clusters."""

import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass

from bench.rig import matrix
from runferry.model.protocol.reply import decode_reply

# Each run of a job leaves a note, and so does each whole run, in a folder of this machine.
JOB = """\
echo started >>"$NOTES/$NAME-$MATRIX_N"
n=0
while [ $n -lt $LINES ]; do echo "line $n of $NAME-$MATRIX_N"; n=$((n + 1)); [ $((n % 5)) != 0 ] || sleep 1; done
echo '<testsuite><testcase name="a"/></testsuite>' >report.xml
[ "$HANG" = no ] || sleep 3600
echo ended >>"$NOTES/$NAME-$MATRIX_N"
exit $CODE
"""
FAILURE_CODE = 3
REQUEST_SIZE = 24
KINDS = {  # a request's jobs: how many, and their keys
    "pass": (10, {"target": "slurm", "run": JOB, "tests": "report.xml"}),
    "fail": (2, {"target": "slurm", "run": JOB}),
    "script": (4, {"target": "slurm", "script": "job.sub"}),
    "podpass": (7, {"target": "kubernetes", "run": JOB, "tests": "report.xml"}),
    "podfail": (1, {"target": "kubernetes", "run": JOB}),
}


@dataclass
class Expected:
    request: object
    key: str
    number: int
    lines: int
    conclusion: str

    @property
    def note(self):
        return f"{self.request.name}-{self.key}-{self.number}"


class Work:
    def __init__(self, rig, notes, seed):
        self._rig, self._notes, self._dice = rig, notes, random.Random(seed)
        self.requests, self.jobs, self._numbers = [], [], itertools.count()

    async def post(self, hangs=False, size=REQUEST_SIZE):
        """Jobs that hang end only if they are cancelled."""
        name, jobs, lines = f"r{next(self._numbers)}", {}, {}
        counts = {key: count * size // REQUEST_SIZE for key, (count, _) in KINDS.items()}
        for key, (_, keys) in KINDS.items():
            lines[key] = self._dice.randrange(5, 75)
            env = {"NOTES": str(self._notes), "NAME": f"{name}-{key}", "LINES": lines[key]}
            env |= {"CODE": FAILURE_CODE * ("fail" in key), "HANG": "yes" if hangs else "no"}
            mounts = {"mounts": f"{self._notes}:{self._notes}"} if key.startswith("pod") else {}
            jobs[key] = matrix(counts[key], env=env, **keys, **mounts)
        request = await self._rig.post(name, jobs, files={"job.sub": f"#!/bin/bash\n{JOB}"})
        self.requests.append(request)
        for key, count in counts.items():
            conclusion = "cancelled" if hangs else "failure" if "fail" in key else "success"
            self.jobs += [Expected(request, key, number, lines[key], conclusion) for number in range(count)]
        return request

    def unanswered(self):
        return [
            each.name for each in self.requests if each.deployment.state in (None, "queued", "in_progress")
        ]

    def faults(self, bucket):
        """Yields (kind, what happened)."""
        checks = self._rig.github.checks(self._rig.github.repo)
        keys = bucket.stored()
        for name, count in Counter(check.name for check in checks if check.title != "Duplicate").items():
            if count > 1:
                yield "verdict", f"there are {count} checks named {name}"
        for request in self.requests:
            own = [check for check in checks if check.external_id.partition("/")[0] == request.id]
            yield from (("verdict", f"{check.name} is still open") for check in own if not check.conclusion)
            summary = next((check for check in own if check.external_id == request.id), None)
            reports = {job.name: job for job in decode_reply(summary.text).jobs} if summary else {}
            for job in (job for job in self.jobs if job.request is request):
                name = f"{job.key} ({job.number})"
                shown = {check.conclusion for check in own if check.name.endswith(f"/ {name}")}
                yield from self._judge_verdict(job, reports.get(name), shown)
                yield from self._judge_runs(job)
                ending = f"{request.id}/{job.key}-{job.number}/log.txt"
                key = next((key for key in keys if key.endswith(ending)), None)
                yield from self._judge_log(job, bucket.get(key).decode() if key else "")

    def _judge_verdict(self, job, report, shown):
        is_right = report and shown | {report.conclusion} == {job.conclusion}
        if not is_right or (job.conclusion == "failure" and report.exitcode != FAILURE_CODE):
            yield "verdict", f"{job.note} should be {job.conclusion}, and is {shown}, {report!r}"

    def _judge_runs(self, job):
        path = self._notes / job.note
        notes = path.read_text().split() if path.exists() else []
        if notes.count("started") > 1:
            yield "twice", f"{job.note} noted {notes}"
        if ("ended" in notes) == (job.conclusion == "cancelled"):
            yield "verdict", f"{job.note} is {job.conclusion}, and noted {notes}"

    def _judge_log(self, job, text):
        """A cancelled job may not have come to its last line."""
        lines = [line for line in text.splitlines() if f"of {job.note}" in line]
        count = len(lines) if job.conclusion == "cancelled" else job.lines
        if lines != [f"line {number} of {job.note}" for number in range(count)]:
            yield "log", f"{job.note} wrote {job.lines} lines, and storage has {json.dumps(text)}"
