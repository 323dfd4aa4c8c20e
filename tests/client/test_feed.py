"""The upload loop and the client's feed, with storage in a folder between them."""

import asyncio
import json
import random
import time
from contextlib import suppress

import aiohttp
import pytest

from runferry.client.following.feed import Feed
from runferry.daemon.core.context import DaemonContext, Status
from runferry.daemon.upload import loop as upload_loop
from runferry.daemon.upload.badge import publish_badge
from runferry.daemon.upload.loop import keep_uploading, remove_expired
from runferry.daemon.upload.objects import block_spans, request_folder
from runferry.errors import UnavailableError
from runferry.model.config.sections import Config
from runferry.model.data.outcome import Findings, Outcome
from runferry.model.data.plan import Badge, Settings, When
from runferry.model.protocol.feed import Artifact, ArtifactListing, FeedJob, Index
from runferry.store.database import connect
from runferry.store.folder import open_folder_storage
from runferry.store.record import Record
from runferry.store.spool import Spool
from runferry.store.storage import Link
from tests.support.replies import SUBMISSION, a_job, a_request
from tests.support.waiting import until

BADGE = "badges/acme/jax/main/nightly.json"


class Scene:
    def __init__(self, folder, storage, session):
        self.storage, self.feed, self.lines, self.days_ahead = storage, Feed(session), [], 0
        rules = [{"when": {"actors": ["ungranted"]}, "badges": False}]
        repos = {"acme/jax": {"targets": [], "badges": True, "rules": rules}}
        config = Config(state_dir=folder, github={"app_id": 1, "private_key_file": "unused"}, repos=repos)
        record = Record(connect(folder), self.now)
        self.context = DaemonContext(
            config, self.now, record, Spool(folder, 1 << 30), None, {}, storage, None, Status(self.now), None
        )
        self._loop = None

    def now(self):
        return time.time() + self.days_ahead * 86400

    async def restart(self):
        await self.stop()
        self._loop = asyncio.create_task(keep_uploading(self.context))

    async def stop(self):
        if self._loop:
            self._loop.cancel()
            with suppress(asyncio.CancelledError):
                await self._loop

    async def admit(self, private=False, badge=None, **origin):
        request_id = f"request-{len(self.context.record.requests)}"
        self.job = a_job(request_id, request_id=request_id)
        request = a_request([self.job], submission=SUBMISSION.model_copy(update={"id": request_id}))
        repository = request.origin.repository.model_copy(update={"private": private})
        origin = request.origin.model_copy(
            update={"repository": repository, "ref": "refs/heads/main"} | origin
        )
        settings = Settings(name="nightly", badge=badge)
        request.intent = request.intent.model_copy(update={"origin": origin, "settings": settings})
        self.request = request
        self.context.record.add(request)
        await until(lambda: request.link)

    def write(self, data):
        self.context.spool.append(self.job, self.job.log, data)

    def end(self, conclusion="success", artifacts=None):
        for name, data in (artifacts or {}).items():
            path = self.context.spool.job_folder(self.job) / "artifacts" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self.job.findings = Findings(artifacts={name: len(data) for name, data in (artifacts or {}).items()})
        self.job.outcome = self.request.outcome = Outcome(conclusion=conclusion)
        self.job.phase, self.request.ended_at = "done", self.now()

    async def follow(self, condition):
        async def holds():
            async for piece in self.feed.follow(self.request.link, must_wait=lambda slug: False):
                assert piece.first_line == len(self.lines)
                self.lines += piece.lines
            return condition()

        await until(holds, "the feed")

    def break_storage(self):
        async def refuse(*_):
            self.refusals += 1
            raise UnavailableError("down")

        self.refusals = 0
        self.storage.put = self.storage.put_file = refuse

    async def keys(self):
        return [stored.key async for stored in self.storage.list("")]


@pytest.fixture
async def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(upload_loop, "ROUND_SECONDS", 0.01)
    monkeypatch.setattr(upload_loop, "SECONDS_PER_WRITE", 0)
    monkeypatch.setattr("runferry.backoff.backoff_seconds", lambda failures, longest: 0.01)
    async with open_folder_storage(tmp_path / "storage") as storage, aiohttp.ClientSession() as session:
        scene = Scene(tmp_path, storage, session)
        await scene.restart()
        yield scene
        await scene.stop()
        scene.context.record.disconnect()


def test_blocks_cover_the_log_stay_few_and_only_grow():
    dice, size, ends = random.Random(1), 0, {}
    while size < 100 << 20:
        size += dice.choice([1, 64 << 10, dice.randrange(3 << 20)])
        spans = block_spans(size)
        assert [start for start, _ in spans] == [0, *(end for _, end in spans[:-1])]
        assert spans[-1][1] == size
        assert len(spans) <= (size >> 22) + 3
        assert all(end >= ends.get(start, 0) for start, end in spans)
        ends |= spans


async def test_every_line_arrives_live_and_once_across_a_restart(scene, tmp_path):
    await scene.admit()
    lines = [f"é {number} {'x' * 100}" for number in range(12_000)]
    log = "\n".join(lines).encode()
    for start, end in [(0, 1), (1, 70_001), (70_001, 1_100_000), (1_100_000, len(log))]:
        scene.write(log[start:end])
        await scene.follow(lambda end=end: len(scene.lines) == log[:end].count(b"\n"))
        await scene.restart()
    scene.end(artifacts={"out/a b.bin": b"\0\xff", "empty": b""})
    await scene.follow(lambda: scene.feed.complete and scene.job.uploaded)
    assert scene.lines == lines
    assert await scene.feed.download(scene.request.link, tmp_path / "out") == []
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert files == {"log.txt": log, "a b.bin": b"\0\xff", "empty": b""}
    assert not [key for key in await scene.keys() if "/blocks/" in key]


@pytest.mark.parametrize("private", [False, True])
async def test_a_check_gets_links_only_on_a_private_repository(scene, private):
    await scene.admit(private=private)
    scene.end()
    await until(lambda: scene.job.uploaded)
    assert list(scene.job.links) == ["Complete log"] * private


async def test_links_are_renewed_before_they_expire(scene):
    async def link(key):
        return Link(f"{key}?day={scene.days_ahead}", 3600)

    scene.storage.link = link
    await scene.admit(private=True)
    scene.days_ahead = 0.03
    await until(
        lambda: scene.request.link.endswith("0.03") and scene.job.links["Complete log"].endswith("0.03")
    )


async def test_an_upload_is_retried_until_storage_is_back(scene):
    scene.break_storage()
    await scene.admit()
    scene.write(b"one\n")
    scene.end()
    await until(lambda: scene.refusals > 5)
    assert not scene.job.uploaded
    del scene.storage.put, scene.storage.put_file
    await scene.follow(lambda: scene.feed.complete)
    assert scene.lines == ["one"]


async def test_an_upload_is_given_up_after_a_day(scene):
    scene.break_storage()
    await scene.admit()
    scene.end()
    scene.days_ahead = 1.01
    await until(lambda: scene.job.uploaded)
    assert await scene.keys() == []


async def test_retention_spares_what_is_young_open_inherited_or_not_its_own(scene):
    await scene.admit()
    await scene.stop()
    old = "requests/2020-01-01/1-request/job/log.txt"
    kept = [BADGE, f"{request_folder(scene.request)}index.json", "requests/notes.txt"]
    kept.insert(2, "requests/2020-01-02/1-earlier/job/artifacts/model")
    scene.request.inherits_from = ["earlier"]
    scene.context.record.save(scene.request)
    for key in (old, *kept):
        await scene.storage.put(key, b"")
    await remove_expired(scene.context.record, scene.storage, cutoff=time.time() - 3600)
    assert old in await scene.keys()
    await remove_expired(scene.context.record, scene.storage, cutoff=time.time() + 1)
    assert await scene.keys() == kept


@pytest.mark.parametrize(
    ("later", "color"),
    [
        ({"run_id": 6}, "red"),
        ({"run_id": 4}, "brightgreen"),
        ({"run_id": 6, "event": "pull_request"}, "brightgreen"),
        ({"run_id": 6, "badge": Badge(label="GPU", when=When(events=["schedule"]))}, "brightgreen"),
        ({"run_id": 6, "actor": "ungranted"}, "brightgreen"),
    ],
    ids=["newer", "older", "pull request", "when", "not granted"],
)
async def test_the_badge_follows_the_newest_run_of_the_branch(scene, later, color):
    for conclusion, run in (("success", {"run_id": 5}), ("failure", later)):
        await scene.admit(**{"badge": Badge(label="GPU")} | run)
        scene.end(conclusion)
        await until(lambda: scene.job.uploaded)
    badge = json.loads(b"".join([chunk async for chunk in scene.storage.read(BADGE)]))
    assert (badge["label"], badge["color"]) == ("GPU", color)


async def test_a_slow_write_of_an_older_badge_does_not_land_on_a_newer_one(scene):
    lock = asyncio.Lock()
    requests, landed, let_go = [], [], asyncio.Event()
    for run_id, conclusion in ((5, "success"), (6, "failure")):
        await scene.admit(badge=Badge(label="GPU"), run_id=run_id)
        requests.append((scene.request, Outcome(conclusion=conclusion)))
    await scene.stop()

    async def put(key, data, content_type):
        if b"green" in data:
            await let_go.wait()
        landed.append(json.loads(data)["color"])

    scene.storage.put = put
    async with asyncio.TaskGroup() as writes:
        for request, outcome in requests:
            request.outcome = request.jobs[0].outcome = outcome
            writes.create_task(publish_badge(scene.context, scene.storage, request, lock))
        asyncio.get_running_loop().call_soon(let_go.set)  # once both have begun
    assert landed == ["brightgreen", "red"]


async def test_a_log_that_storage_has_only_in_part_does_not_replace_the_relayed_one(scene, tmp_path):
    await scene.admit()
    scene.write(b"start\n")
    await scene.follow(lambda: scene.lines)
    scene.break_storage()
    scene.write(b"the cause\n")
    scene.end("failure")
    relayed = tmp_path / "out" / scene.job.spec.slug / "log.txt"
    relayed.parent.mkdir(parents=True)
    relayed.write_text("start\nthe cause\n")  # its end came in the reply's tail

    [note] = await scene.feed.download(scene.request.link, tmp_path / "out")

    assert "not all in storage" in note and relayed.read_text() == "start\nthe cause\n"


async def test_no_name_leads_out_of_the_folder(scene, tmp_path):
    async def stored(key, data):
        await scene.storage.put(key, data)
        return (await scene.storage.link(key)).url

    out, url = tmp_path / "out", await stored("file", b"x")
    (out / "job/artifacts").mkdir(parents=True)
    (out / "job/artifacts/link").symlink_to(tmp_path)
    bad = ["../../../escaped", f"{tmp_path}/escaped", "link/escaped", "a\0"]
    files = [Artifact(path=path, size=1, url=url) for path in (*bad, "good")]
    files.append(Artifact(path="short", size=2, url=url))
    job = FeedJob(
        artifacts=await stored("list", ArtifactListing(files=files).model_dump_json().encode()), complete=True
    )
    index = Index(written_at=1, jobs={"job": job, "..": FeedJob(complete=True)})
    notes = await scene.feed.download(await stored("index", index.model_dump_json().encode()), out)
    assert len(notes) == len(bad) + 2
    assert sorted(path.name for path in (out / "job/artifacts").iterdir()) == ["good", "link"]
    assert not (tmp_path / "escaped").exists()
    assert not (tmp_path / "log.txt").exists()
