"""Jobs, attempts and requests in a few words, for the tables of the pure rules."""

from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Deployment, Within
from tests.support.replies import SUBMISSION, a_job, a_request

OUTCOMES = {
    "passed": Outcome(conclusion="success", exitcode=0),
    "failed": Outcome(conclusion="failure", cause="job", reason="Exited with 1", exitcode=1),
    "timed out": Outcome(conclusion="timed_out", cause="job", reason="Hit its limit"),
    "node failed": Outcome(conclusion="failure", cause="cluster", reason="A node failed"),
    "lost": Outcome(conclusion="failure", cause="lost", reason="No trace"),
    "cancelled": Outcome(conclusion="cancelled", reason="Cancelled"),
    "skipped": Outcome(conclusion="skipped"),
}


def attempt(ending=None, allocation=None, started=True, **fields):
    """`ending` names an outcome, and `allocation` is the mark of the one that it is a step of."""
    usual = {
        "mark": "m",
        "target": "dgx",
        "stage": "released" if ending else "live",
        "submitted_at": 0,
        "started_at": 1 if started else None,
        "outcome": OUTCOMES.get(ending),
        "within": allocation and Within(mark=allocation, native_id="1"),
    }
    return Attempt(**usual | fields)


def job(name="a", stage="ready", *attempts, **fields):
    """`stage` may name an outcome. The fields are the job's or its spec's."""
    made = a_job(name)
    of_spec = {key: fields.pop(key) for key in list(fields) if key in type(made.spec).model_fields}
    usual = {
        "spec": made.spec.model_copy(update=of_spec),
        "phase": "done" if stage in OUTCOMES else "waiting" if stage in ("blocked", "ready") else stage,
        "ready_at": None if stage == "blocked" else 0,
        "outcome": OUTCOMES.get(stage),
        "all_attempts": list(attempts),
    }
    return made.model_copy(update=usual | fields)


def request(*jobs, number=1, origin=None, settings=None, **fields):
    """A request that GitHub got as the `number`th, and that is this daemon's."""
    submission = SUBMISSION.model_copy(update={"id": f"request-{number}"})
    made = a_request(list(jobs), submission=submission, **{"stage": "owned"} | fields)
    made.intent = made.intent.model_copy(
        update={
            "deployment": Deployment(id=number, created_at=number),
            "origin": made.origin.model_copy(update={"run_id": number} | (origin or {})),
            "settings": made.intent.settings.model_copy(update=settings or {}),
        }
    )
    for each in made.jobs_and_allocations:
        each.request_id = made.id
    return made
