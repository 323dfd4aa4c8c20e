"""Requests as the daemon holds them, for tests of the reply and of the client that reads it."""

import hashlib

from runferry.model.data.origin import Origin, Repository
from runferry.model.data.outcome import Outcome
from runferry.model.data.plan import JobSpec, RunBody, Settings
from runferry.model.data.state import Attempt, Intent, Job, Request
from runferry.model.data.submission import Submission

SUBMISSION = Submission(
    id="0123456789ab", queue="runferry", accept_by=2e9, file="ci.yml", files={"ci.yml": "jobs: {a: {run: é}}"}
)


def noise(seed, length=64):
    """Text that hardly compresses."""
    return hashlib.shake_128(str(seed).encode()).hexdigest(length // 2)


def a_job(name, conclusion=None, **fields):
    spec = JobSpec(
        id=f"id-{name}",
        key=name,
        name=name,
        slug=name,
        where="ci.yml:1",
        target="dgx",
        body=RunBody(text="true"),
    )
    return Job(
        request_id=SUBMISSION.id,
        spec=spec,
        phase="done" if conclusion else "running",
        outcome=conclusion and Outcome(conclusion=conclusion, state="DONE", exitcode=0),
        ready_at=90,
        ended_at=160 if conclusion else None,
        all_attempts=[
            Attempt(
                mark="m",
                target="dgx",
                stage="released" if conclusion else "live",
                submitted_at=90,
                started_at=100,
                ended_at=conclusion and 160,
                native_id="4711",
            )
        ],
    ).model_copy(update=fields)


def a_request(jobs, conclusion=None, submission=SUBMISSION, **fields):
    repository = Repository(id=1, name="acme/jax", installation=1)
    intent = Intent(
        submission=submission,
        origin=Origin(repository=repository, sha="a", head_sha="a", ref="r", event="push", actor="someone"),
        settings=Settings(name="nightly"),
        check_name="runferry: nightly",
        deployment=None,
        admitted_at=0,
    )
    return Request(intent=intent, jobs=jobs, outcome=conclusion and Outcome(conclusion=conclusion), **fields)
