"""What the history of failures adds to the record, and to the verdict of a request in which every job fails.

The daemon's own code stores the runs, without a cluster or GitHub. In every run, each job fails with `failures`
tests, which are other ones each time. That is the worst case, since tests that pass are only counted.
"""

import tempfile
import time
from pathlib import Path
from random import Random
from types import SimpleNamespace

from bench.figures import main, show
from runferry.daemon.core import history
from runferry.model.data.outcome import Findings, TestCase, TestCounts, TestReport
from runferry.store import database
from runferry.store import history as stored
from runferry.store.record import Record
from tests.support.replies import a_job, a_request

TARGET_MEGABYTES = 100
TARGET_SECONDS = 1


def a_failed_run(number, jobs, tests, failures):
    random, own_tests = Random(number), tests // jobs
    request = a_request([a_job(f"shard-{shard}", "failure") for shard in range(jobs)])
    origin = request.origin.model_copy(
        update={"ref": "refs/heads/main", "run_id": number, "sha": f"{number // 2:040}"}
    )
    request.intent = request.intent.model_copy(update={"origin": origin, "deployment": "any"})
    for job in request.jobs:
        job.spec = job.spec.model_copy(update={"id": f"{job.spec.name}-{number:014}"})
        cases = [
            TestCase(name=f"tests/{job.spec.name}/test_attention.py::test_matches_reference[bfloat16-{each}]")
            for each in random.sample(range(own_tests), failures)
        ]
        counts = TestCounts(total=own_tests, passed=own_tests - failures, failed=failures)
        job.findings = Findings(tests=TestReport(counts=counts, failures=cases))
    return request


async def measure(tests=50_000, runs=1000, jobs=50, failures=100):
    with tempfile.TemporaryDirectory() as folder:
        record = Record(database.connect(Path(folder)), time.time)
        context, path = SimpleNamespace(record=record, clock=time.time), Path(folder, database.FILE_NAME)
        empty = path.stat().st_size

        for number in range(1, runs + 1):
            request = a_failed_run(number, jobs, tests, failures)
            record.requests[request.id] = request
            for job in request.jobs:
                history.remember(context, job)
            await record.commit()
            if number % 10 == 0:  # as if the daemon's housekeeping, every 10 minutes, met a run a minute
                await record.query(lambda connection: stored.expire(time.time(), connection))

        request = a_failed_run(runs + 1, jobs, tests, failures)
        record.requests[request.id] = request
        delays = []
        for job in request.jobs:
            began = time.perf_counter()
            job.findings = await history.with_histories(context, job, job.outcome, job.findings)
            history.remember(context, job)
            delays.append(time.perf_counter() - began)
            assert all(case.history.is_compared for case in job.findings.tests.failures)
        began = time.perf_counter()
        await record.commit()
        delay = sum(delays) + time.perf_counter() - began
        record.disconnect()
        title = f"History of {tests:,} tests over {runs:,} runs"
        show(f"{title} adds to the record", (path.stat().st_size - empty) / 1e6, "MB", TARGET_MEGABYTES)
        note = f"{jobs} jobs that fail at once; at most {max(delays):.3f} s for one"
        show(f"{title} adds to a request's verdict", delay, "s", TARGET_SECONDS, note)


if __name__ == "__main__":
    main(measure)
