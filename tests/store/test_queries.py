"""Some queries name fields of the stored JSON, which no type checker sees. Each is asked of real rows here."""

import time
from functools import partial

from runferry.model.data.marks import job_id_of
from runferry.store import database, queries
from runferry.store.record import Record
from tests.support.replies import SUBMISSION, a_job, a_request
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.world import simulated


def holds(world, run):
    with database.reading(world.folder / "state") as connection:
        return queries.holds_attempt(job_id_of(run.mark), run.mark, connection)


@simulated
async def test_the_sweep_is_told_of_running_and_queued_attempts_but_not_of_released_ones(world):
    eks = world.clusters["eks"] = Cluster(world.now)
    eks.queue_seconds = 3600
    world.config["targets"] |= {"eks": {"kind": "local"}, "gke": {"kind": "local"}}
    world.clusters["gke"] = eks
    world.policy["targets"] += ["eks", "gke"]
    world.start()
    jobs = {"short": {"target": "dgx"}, "long": {"target": "dgx", "SECONDS": 600}}
    await world.post(jobs | {"listed": {"target": ["eks", "gke"]}})
    await world.until(lambda: world.logged("job.finished") and world.cluster.runs[0].released)
    short, long = world.cluster.runs
    await world.until(lambda: not holds(world, short), 10)

    assert holds(world, long) and holds(world, eks.gated[0])
    with database.reading(world.folder / "state") as connection:
        assert queries.count_unfinished_jobs(connection) == 2


async def test_a_request_whose_files_an_open_one_uses_is_kept(tmp_path):
    record = Record(database.connect(tmp_path), time.time)
    for name, inherits_from in (
        ("request-used", []),
        ("request-unused", []),
        ("request-heir", ["request-used"]),
    ):
        job = a_job(name, "success", request_id=name)
        submission = SUBMISSION.model_copy(update={"id": name})
        record.add(a_request([job], submission=submission, inherits_from=inherits_from))
    for name in ("request-used", "request-unused"):
        record.close(record.requests[name])
    later = time.time() + 1

    assert await record.query(partial(queries.inherited_requests, later)) == {"request-used"}
    assert await record.query(partial(queries.delete_oldest, later, 10)) == 1
    assert await record.find("request-used") and not await record.find("request-unused")
