"""What `gather_findings` makes of the files that a target, or a bucket, hands over."""

import asyncio
import time

import pytest

from runferry.daemon.core.context import TargetState, handle_of
from runferry.daemon.verdict import files as collect_files
from runferry.daemon.verdict import findings as collect
from runferry.errors import UnavailableError
from runferry.model.config.sections import Config, StorageConfig
from runferry.model.data import plan
from runferry.model.data.outcome import Outcome
from runferry.model.data.step_files import StepFiles
from runferry.store.spool import Spool
from runferry.targets.interface import Omission
from runferry.trust.masking import Masker
from tests.support.replies import a_job, a_request
from tests.support.waiting import until

SECRET = "s3cret<value>"
PASSING = b'<testsuite><testcase name="a"/></testsuite>'
REPORTS = plan.TestsSpec(files=["*.xml"])


class Scene:
    """Stands in for the daemon's parts, and for a target that hands over `files` three bytes at a time."""

    def __init__(self, folder):
        self.config = Config(state_dir=folder, github={"app_id": 1, "private_key_file": "unused"})
        self.spool, self.storage, self.clock = Spool(folder, 1 << 20), object(), time.time
        self.files, self.notes, self.job = {}, [], a_job("job")
        self.maskers, self.targets = self, {self.job.target: TargetState("", None, self, None, None)}
        self.attempt = self.job.attempts[0]
        self.attempt.outcome, self.attempt.ended_at = Outcome(conclusion="success"), time.time()

    async def of(self, _):
        return Masker([SECRET])

    async def read_step_files(self, _handle):
        return StepFiles()

    async def collect(self, _handle, _globs, sink):
        async def content(data):
            for start in range(0, len(data), 3):
                yield data[start : start + 3]

        for name, data in self.files.items():
            await sink(name, content(data))
        return self.notes

    async def gather(self, **spec):
        self.job.spec = self.job.spec.model_copy(update=spec)
        return await collect.gather_findings(self, a_request([self.job]), self.job, handle_of(self.job))


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


async def test_secrets_are_masked_in_artifacts_their_names_and_escaped_messages(scene):
    scene.files = {f"{SECRET}.txt": f"a {SECRET} b".encode()}
    assert (await scene.gather(artifacts=["*"])).artifacts == {"***.txt": 7}
    assert (scene.spool.job_folder(scene.job) / "artifacts/***.txt").read_text() == "a *** b"
    scene.files = {
        "a.xml": b'<testsuite><testcase><error message="s3cret&#60;value>"/></testcase></testsuite>'
    }
    assert (await scene.gather(tests=REPORTS)).tests.failures[0].message == "***"


async def test_a_second_call_starts_from_scratch(scene):
    scene.files = {"a.xml": PASSING}
    first = await scene.gather(tests=REPORTS, artifacts=["*"])
    assert (first.problem, first.notes, first.tests.counts.total) == (None, (), 1)
    assert await scene.gather() == first


@pytest.mark.parametrize(
    ("cap", "value", "said"), [("MAX_FILES", 1, "first 1 files"), ("MAX_BYTES", 50, "Collecting stopped")]
)
async def test_a_cap_is_a_note_for_artifacts_and_a_failure_for_tests(scene, monkeypatch, cap, value, said):
    monkeypatch.setattr(collect_files, cap, value)
    scene.files = {"a.xml": PASSING, "b.xml": PASSING}
    findings = await scene.gather(artifacts=["*"])
    assert (list(findings.artifacts), findings.problem) == (["a.xml"], None)
    assert said in findings.notes[0]
    assert said in (await scene.gather(tests=REPORTS)).problem


async def test_a_name_that_leads_out_is_noted_and_not_written(scene, tmp_path):
    scene.files = {"../escaped": b"x", f"{tmp_path}/escaped": b"x", "good": b"x", "good/below": b"x"}
    findings = await scene.gather(artifacts=["*"])
    assert (list(findings.artifacts), len(findings.notes)) == (["good"], 3)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("b.xml", "tests: b.xml was passed over: why"),
        ("caf\udce9.xml", "tests: caf\\udce9.xml was passed over: why"),
        ("out/gpu", "tests: out/gpu was passed over: why"),
        ("out", "tests: out was passed over: why"),
        (None, "tests: why"),
        ("venv/python", None),
        ("out/gpu/link", None),
    ],
)
async def test_a_report_that_may_be_missing_fails_the_job(scene, path, problem):
    links = [Omission("it is a link", f"venv/link{number}") for number in range(collect.MAX_NOTES + 5)]
    scene.files, scene.notes = {"a.xml": PASSING}, [*links, Omission("why", path)]
    findings = await scene.gather(tests=plan.TestsSpec(files=["**/*.xml", "out/gpu/*.xml"]))
    assert findings.problem == problem
    assert len(findings.notes) == collect.MAX_NOTES + 1


async def test_a_file_that_was_not_published_is_known_however_many_notes_there_are(scene):
    scene.notes = [Omission("it is a link", f"tb/{number}") for number in range(collect.MAX_NOTES + 5)]
    request = a_request([scene.job])
    settings = plan.Settings(name="n", publish=plan.Publish(files=["tb/7"], to="board", folder="f"))
    request.intent = request.intent.model_copy(update={"settings": settings})
    scene.job.spec = scene.job.spec.model_copy(update={"artifacts": ["tb/*"]})
    findings = await collect.gather_findings(scene, request, scene.job, handle_of(scene.job))
    assert findings.unpublished == "tb/7 was passed over: it is a link"


@pytest.mark.parametrize(("shares_folder", "published"), [(False, ["1", "2"]), (True, ["1"])])
async def test_a_job_beside_others_publishes_only_the_files_that_it_names(scene, shares_folder, published):
    scene.files, request = {"tb/1": b"own", "tb/2": b"half"}, a_request([scene.job])
    settings = plan.Settings(name="n", publish=plan.Publish(files=["tb"], to="board", folder="f"))
    request.intent = request.intent.model_copy(update={"settings": settings})
    scene.job.spec = scene.job.spec.model_copy(update={"artifacts": ["tb/1"], "shares_folder": shares_folder})
    findings = await collect.gather_findings(scene, request, scene.job, handle_of(scene.job))
    assert (
        sorted(each.name for each in (scene.spool.job_folder(scene.job) / "publish/tb").iterdir())
        == published
    )
    assert any("'tb/2' is left out" in note for note in findings.notes) == shares_folder


async def test_a_masked_file_is_not_published_when_the_target_then_falls_silent(scene):
    async def falls_silent(*arguments):
        await Scene.collect(scene, *arguments)
        raise UnavailableError("The connection was lost")

    scene.collect, scene.files, request = falls_silent, {"model": SECRET.encode()}, a_request([scene.job])
    settings = plan.Settings(name="n", publish=plan.Publish(files=["*"], to="board", folder="f"))
    request.intent = request.intent.model_copy(update={"settings": settings})
    scene.attempt.ended_at -= collect.EXTRAS_PATIENCE_SECONDS
    findings = await collect.gather_findings(scene, request, scene.job, handle_of(scene.job))
    assert findings.unpublished == "The connection was lost"
    assert not (scene.spool.job_folder(scene.job) / "publish/model").exists()


async def test_artifacts_that_cannot_be_fetched_do_not_fail_tests_that_passed(scene):
    async def broken(_handle, globs, sink):
        if "*.ckpt" in globs:
            raise UnavailableError("The connection was lost")
        return await Scene.collect(scene, _handle, globs, sink)

    scene.files, scene.collect = {"a.xml": PASSING}, broken
    with pytest.raises(UnavailableError):
        await scene.gather(tests=REPORTS, artifacts=["*.ckpt"])
    scene.attempt.ended_at -= 600
    findings = await scene.gather()
    assert (findings.problem, findings.notes) == (None, ("artifacts: The connection was lost",))


async def test_only_the_last_attempts_log_is_read(scene):
    scene.spool.append(scene.job, scene.job.log, b"a.py::test_a FAILED\nCUDA error: first\n")
    scene.attempt.log_start = scene.job.log.size
    scene.spool.append(scene.job, scene.job.log, b"a.py::test_a PASSED\nNCCL error: second\n")
    scene.attempt.outcome = Outcome(conclusion="failure")
    findings = await scene.gather(tests=plan.TestsSpec(log=True))
    assert (findings.problem, findings.tests.counts.total) == (None, 1)
    assert findings.first_error == "a.py::test_a PASSED\nNCCL error: second"


async def test_a_log_past_its_cap_cannot_vouch_for_its_tests(scene):
    scene.spool.append(scene.job, scene.job.log, b"a.py::test_a PASSED\n" + b"\n" * (1 << 20))
    assert "capped at 1 MiB" in (await scene.gather(tests=plan.TestsSpec(log=True))).problem


@pytest.mark.s3
async def test_a_prefix_gives_only_what_this_attempt_wrote_below_it(scene, bucket):
    bucket.put("te/1/earlier.log", b"a.py::test_old FAILED\n")
    written = time.time()
    scene.attempt.submitted_at = await until(lambda: time.time() > written + 1.1 and time.time())
    for key in ("te/1/rank0/tests.log", "te/10/tests.log"):
        bucket.put(key, b"[gw0] PASSED a.py::test_a\n")
    bucket.put("te/1/done", b"")
    prefix = f"s3://{bucket.name}/te/1"
    findings = await scene.gather(tests=plan.TestsSpec(files=[prefix]), artifacts=[f"{prefix}/**/*.log"])
    assert (findings.problem, findings.tests.counts.total) == (None, 1)
    assert list(findings.artifacts) == ["rank0/tests.log"]
    assert "before this attempt" in findings.notes[0]
    assert "it is empty" in (await scene.gather(tests=plan.TestsSpec(files=[f"{prefix}/done"]))).problem


@pytest.mark.s3
async def test_an_object_that_two_addresses_name_counts_once(scene, bucket):
    scene.attempt.submitted_at = 0
    bucket.put("te/a.xml", PASSING)
    addresses = [f"s3://{bucket.name}/te/", f"s3://{bucket.name}/te/*.xml"]
    findings = await scene.gather(tests=plan.TestsSpec(files=addresses))
    assert (findings.problem, findings.tests.counts.total) == (None, 1)


async def test_a_silent_bucket_of_artifacts_does_not_hold_the_verdict(scene, monkeypatch):
    async def silence(*_, **__):
        await asyncio.Event().wait()

    monkeypatch.setattr("runferry.store.s3.S3Storage._call", silence)
    monkeypatch.setattr(collect_files, "FIRST_ANSWER_SECONDS", 0.01, raising=False)
    findings = await asyncio.wait_for(scene.gather(artifacts=["s3://results/te/"]), 20)
    assert findings.problem is None
    assert "cannot be read" in findings.notes[0]


@pytest.mark.s3
async def test_a_bucket_that_is_down_holds_only_tests_and_not_for_ever(scene, bucket, s3_gate):
    s3_gate.fails = lambda request: True
    storage = StorageConfig(bucket="unused", endpoint_url=s3_gate.url)
    scene.config = scene.config.model_copy(update={"storage": storage})
    prefix = f"s3://{bucket.name}/te/"
    findings = await scene.gather(artifacts=[prefix])
    assert findings.problem is None
    assert "cannot be read" in findings.notes[0]
    with pytest.raises(UnavailableError):
        await scene.gather(tests=plan.TestsSpec(files=[prefix]))
    scene.attempt.ended_at -= collect.S3_PATIENCE_SECONDS
    assert f"{prefix} cannot be read" in (await scene.gather()).problem
