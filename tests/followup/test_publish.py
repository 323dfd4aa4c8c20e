import asyncio
import secrets
from pathlib import Path

import pytest

from runferry.daemon.followup import cancel_followups
from runferry.followup.publish import OWNER_FILE
from runferry.model.config.sections import DestinationConfig
from runferry.model.data.outcome import Findings
from runferry.store.storage import bucket_config, open_storage
from runferry.targets.hosts import open_host
from tests.support.lab import lab_env
from tests.support.night import FAILED, PASSED
from tests.support.slurm import ssh_settings
from tests.support.waiting import until

TOP = {"publish": {"files": "tb/**", "to": "board", "folder": "${{ date }}/PAX $(x)"}}
ODD_NAME = "tb/it's; -é *"
EXPECTED = {
    f"2026-03-01/PAX $(x)/test-{number}/{name}": f"test-{number}".encode()
    for number in (1, 2)
    for name in ("tb/train/events", ODD_NAME)
}


async def publish(
    night, destination, end=PASSED, names=("tb/train/events", ODD_NAME), gap=None, top=TOP, **origin
):
    night.policy["publish"] = ["b*"]
    night.sections["destinations"] = {"board": destination}
    request = await night.admit(top, job={"matrix": {"n": [1, 2]}}, **origin)
    for job in request.jobs:
        for name in names:
            path = night.context.spool.job_folder(job) / "publish" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(job.spec.slug)
    return await night.finish(request, end, Findings(unpublished=gap))


def to(folder, **keys):
    return {"publish": TOP["publish"] | {"folder": folder} | keys}


def content_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != OWNER_FILE)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("end", [PASSED, FAILED])
async def test_to_a_path_after_a_failure_too(night, tmp_path, end):
    destination = {
        "path": str(tmp_path / "board"),
        "url": "https://board.example/#scalars&regexInput={folder}",
    }
    request = await publish(night, destination, end)
    assert content_of(tmp_path / "board") == EXPECTED
    assert request.followups["publish"].url.endswith("&regexInput=2026-03-01%2FPAX%20%24%28x%29")
    assert request.outcome == end


@pytest.mark.slurm
async def test_over_ssh(night, cluster_folder):
    await publish(night, {"path": str(cluster_folder), **ssh_settings()})
    assert content_of(cluster_folder) == EXPECTED
    assert {Path(cluster_folder, name).owner() for name in EXPECTED} == {lab_env("slurm")["LAB_USER"]}


@pytest.mark.s3
async def test_to_a_bucket(night, monkeypatch):
    import aioboto3

    for name, value in lab_env("s3").items():
        monkeypatch.setenv(name, value)
    bucket = f"board-{secrets.token_hex(4)}"
    async with aioboto3.Session().client("s3") as client:
        await client.create_bucket(Bucket=bucket)
    await publish(night, {"path": f"s3://{bucket}/logs"})
    async with open_storage(bucket_config(bucket, None)) as storage:
        keys = [each.key async for each in storage.list("")]
        found = {key: b"".join([part async for part in storage.read(key)]) for key in keys}
        owner = f"logs/2026-03-01/PAX $(x)/{OWNER_FILE}"
        assert found.pop(owner) == b"%d\n" % night.github.repo.id
        await storage.put(owner, b"999\n")
    again = await publish(night, {"path": f"s3://{bucket}/logs"}, top=to("2026-03-01/PAX $(x)"))
    assert "another repository (id 999)" in again.outcome.reason
    assert found == {f"logs/{name}": content for name, content in EXPECTED.items()}


async def test_a_destination_that_cannot_be_written_turns_the_verdict_red(night, tmp_path):
    (tmp_path / "board").touch()
    request = await publish(night, {"path": str(tmp_path / "board")})
    assert request.outcome.conclusion == "failure"
    assert "publish failed: Could not create the folders" in request.outcome.reason


async def test_a_publish_that_fails_leaves_no_drafts(night, tmp_path):
    (tmp_path / "board/a/test-2/tb/events").mkdir(parents=True)
    request = await publish(night, {"path": str(tmp_path / "board")}, names=["tb/events"], top=to("a"))
    assert "Could not put the files in place" in request.outcome.reason
    assert content_of(tmp_path / "board") == {"a/test-1/tb/events": b"test-1"}


@pytest.mark.parametrize("way", ["local", pytest.param("ssh", marks=pytest.mark.slurm)])
async def test_a_publish_that_is_cancelled_leaves_no_drafts(night, tmp_path, monkeypatch, request, way):
    board = request.getfixturevalue("cluster_folder") if way == "ssh" else tmp_path / "board"
    destination = {"path": str(board), **(ssh_settings() if way == "ssh" else {})}
    host = type(open_host(DestinationConfig(**destination)))
    put, drafts = host.put, []

    async def put_until_cancelled(self, source, draft):
        await put(self, source, draft)
        if "test-2" in draft:
            drafts.extend(content_of(board))
            cancel_followups(night.record, night.record.requests["request-1"], "Stopped by ada")
            await asyncio.Event().wait()

    monkeypatch.setattr(host, "put", put_until_cancelled)
    await publish(night, destination)
    assert len(drafts) == 3
    await until(lambda: not content_of(board), "the drafts to go", 10)


async def test_a_file_that_could_not_be_collected_fails_the_followup(night, tmp_path):
    followup = (await publish(night, {"path": str(tmp_path)}, gap="tb/x is a FIFO")).followups["publish"]
    assert (followup.status, followup.summary.partition(", but ")[2]) == (
        "failed",
        "not all (tb/x is a FIFO)",
    )


@pytest.mark.parametrize(("end", "status"), [(PASSED, "failed"), (FAILED, "skipped")])
async def test_nothing_to_publish(night, tmp_path, end, status):
    followup = (await publish(night, {"path": str(tmp_path)}, end, names=())).followups["publish"]
    assert (followup.status, followup.summary) == (status, "No job left a file that matches tb/**")


@pytest.mark.parametrize(("end", "status"), [(PASSED, "done"), (FAILED, "skipped")])
async def test_under_on_success_a_failure_is_not_published(night, tmp_path, end, status):
    request = await publish(night, {"path": str(tmp_path / "board")}, end, top={"on-success": TOP})
    assert (request.followups["publish"].status, (tmp_path / "board").exists()) == (status, end is PASSED)


PULL = {"ref": "refs/pull/1/merge", "event": "pull_request", "pull_request": 1}


@pytest.mark.parametrize(
    ("origin", "when", "status"),
    [
        ({"ref": "refs/tags/v1", "event": "push"}, None, "done"),
        ({"ref": "refs/heads/topic", "event": "push"}, None, "skipped"),
        ({"ref": "refs/heads/topic", "event": "push"}, {"event": "push"}, "skipped"),
        ({"ref": "refs/heads/topic", "event": "push"}, {"branch": "top*"}, "done"),
        (PULL, None, "skipped"),
        (PULL, {"event": "pull_request"}, "done"),
        ({"event": "pull_request_target"}, None, "skipped"),
        ({"event": "manual"}, {"branch": "main"}, "skipped"),
    ],
)
async def test_only_the_default_branch_and_tags_publish_unless_others_are_named(
    night, tmp_path, origin, when, status
):
    top = to("a", when=when) if when else TOP
    request = await publish(night, {"path": str(tmp_path / "board")}, top=top, **origin)
    assert (request.followups["publish"].status, (tmp_path / "board").exists()) == (status, status == "done")


@pytest.mark.parametrize(
    ("theirs", "is_refused"), [("a/b", True), ("a", True), ("a/b/test-1", True), ("a/c", False)]
)
async def test_a_folder_that_another_repository_wrote_is_refused(night, tmp_path, theirs, is_refused):
    destination = {"path": str(tmp_path / "board")}
    for _ in range(2):
        assert (await publish(night, destination, top=to(theirs))).outcome == PASSED
    before = content_of(tmp_path / "board")
    (tmp_path / "board" / theirs / OWNER_FILE).replace(tmp_path / "own")
    assert (tmp_path / "own").read_text() == f"{night.github.repo.id}\n"
    (tmp_path / "board" / theirs / OWNER_FILE).write_text("999\n")

    request = await publish(night, destination, names=["tb/new"], top=to("a/b"))

    assert ("another repository (id 999)" in request.outcome.reason) == is_refused
    assert (content_of(tmp_path / "board") == before) == is_refused
