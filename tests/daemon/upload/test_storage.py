import asyncio
import json
import random
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from yarl import URL

from runferry.errors import UnavailableError
from runferry.model.config.sections import StorageConfig
from runferry.store import s3
from runferry.store.folder import open_folder_storage
from runferry.store.storage import open_storage

ODD_KEY = "job/a b+c%20é?#&.txt"


@pytest.fixture
async def clone(bucket, s3_gate):
    async with open_storage(StorageConfig(bucket=bucket.name, endpoint_url=s3_gate.url)) as storage:
        yield storage


@pytest.fixture
async def folder(tmp_path):
    async with open_folder_storage(tmp_path / "storage") as storage:
        yield storage


@pytest.fixture(params=["folder", pytest.param("clone", marks=pytest.mark.s3)])
def storage(request):
    return request.getfixturevalue(request.param)


async def fetch(url, **headers):
    async with aiohttp.request("GET", URL(url, encoded=True), headers=headers) as response:
        return response.status, await response.read(), response.headers.get("ETag")


async def keys(storage, prefix=""):
    return [stored.key async for stored in storage.list(prefix)]


async def test_a_link_made_in_advance_serves_ranges_and_only_with_its_signature(storage):
    link = await storage.link(ODD_KEY)
    assert (await fetch(link.url))[0] == 404
    await storage.put(ODD_KEY, b"0123456789")
    status, body, etag = await fetch(link.url, Range="bytes=2-4")
    assert (status, body) == (206, b"234")
    assert (await fetch(link.url, **{"If-None-Match": etag}))[0] == 304
    assert (await fetch(storage.address(ODD_KEY)))[0] == 403


async def test_a_file_of_several_parts_comes_back_whole_and_can_be_deleted(storage, tmp_path):
    data = random.Random(1).randbytes(2 * s3.PART_BYTES + 5)
    (tmp_path / "big").write_bytes(data)
    await storage.put_file(ODD_KEY, tmp_path / "big")
    await storage.put("other", b"")
    assert b"".join([chunk async for chunk in storage.read(ODD_KEY)]) == data
    assert await keys(storage, "job/") == [ODD_KEY]
    await storage.delete([ODD_KEY, "never there"])
    assert await keys(storage) == ["other"]


@pytest.mark.s3
async def test_lists_and_deletes_more_than_a_thousand_keys(bucket):
    names = [f"{number:04}" for number in range(1005)]
    async with open_storage(StorageConfig(**bucket.config)) as storage:
        await asyncio.gather(*(storage.put(name, b"") for name in names))
        assert await keys(storage) == names
        await storage.delete(names[1:])
    assert bucket.stored() == ["runferry/0000"]


@pytest.mark.s3
async def test_a_failed_upload_leaves_no_parts(clone, bucket, s3_gate, tmp_path):
    (tmp_path / "big").write_bytes(bytes(s3.PART_BYTES + 1))
    s3_gate.fails = lambda request: request.query.get("partNumber") == "2"
    with pytest.raises(UnavailableError, match="503"):
        await clone.put_file("big", tmp_path / "big")
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix="runferry/big").get("Uploads")


@pytest.fixture
def aws_config(bucket, tmp_path, monkeypatch):
    """The only place that credentials come from."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.mark.s3
async def test_credentials_that_appear_or_are_replaced_are_picked_up(bucket, aws_config, monkeypatch):
    monkeypatch.setattr(s3, "RECONNECT_SECONDS", 0)
    profile = f"[default]\naws_access_key_id = {bucket.env['AWS_ACCESS_KEY_ID']}\naws_secret_access_key = "
    async with open_storage(StorageConfig(**bucket.config)) as storage:
        with pytest.raises(UnavailableError, match="Unable to locate credentials"):
            await storage.put("a", b"")
        aws_config.write_text(profile + "revoked")
        with pytest.raises(UnavailableError, match="SignatureDoesNotMatch"):
            await storage.put("a", b"")
        aws_config.write_text(profile + bucket.env["AWS_SECRET_ACCESS_KEY"])
        await storage.put("a", b"")
    assert bucket.stored() == ["runferry/a"]


@pytest.mark.s3
async def test_expiring_credentials_are_renewed_and_shorten_links(bucket, aws_config, tmp_path):
    def issue(minutes):
        role = {"RoleArn": "arn:aws:iam::000000000000:role/ci", "RoleSessionName": "ci"}
        issued = bucket.connect("sts").assume_role(**role)["Credentials"]
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        (tmp_path / "issued").write_text(json.dumps(issued | {"Version": 1, "Expiration": expiry}))
        return issued["AccessKeyId"]

    aws_config.write_text(f"[default]\ncredential_process = cat {tmp_path / 'issued'}\n")
    async with open_storage(StorageConfig(**bucket.config)) as storage:
        for minutes in (5, 60):
            key_id = issue(minutes)
            await storage.put("a", b"content")
            link = await storage.link("a")
            assert key_id in link.url
            assert minutes * 30 < link.seconds <= minutes * 60
            assert (await fetch(link.url))[1] == b"content"


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"bucket": "logs"}, "https://logs.s3.af-south-1.amazonaws.com/runferry/key?"),
        ({"bucket": "ci.logs"}, "https://s3.af-south-1.amazonaws.com/ci.logs/runferry/key?"),
        ({"bucket": "logs", "endpoint_url": "http://localhost:9"}, "http://localhost:9/logs/runferry/key?"),
    ],
)
async def test_a_link_into_aws_uses_the_regional_host(monkeypatch, settings, start):
    """Signing makes no call."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    async with open_storage(StorageConfig(region="af-south-1", **settings)) as storage:
        assert (await storage.link("key")).url.startswith(start)
