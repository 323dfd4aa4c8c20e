import base64
import gzip
import hashlib
import json

import pytest

from runferry.errors import InputError
from runferry.model.protocol.payload import read_payload, write_body, write_payload
from tests.support.replies import SUBMISSION, noise


def with_body(data):
    return {"version": 1, "body": base64.b64encode(gzip.compress(data)).decode()}


def with_fields(**fields):
    return with_body(json.dumps(SUBMISSION.model_dump() | fields).encode())


@pytest.mark.parametrize("as_github_returns_it", [dict, json.dumps])
@pytest.mark.parametrize("token", [None, "a.b.c"])
def test_a_payload_reads_back(as_github_returns_it, token):
    body = write_body(SUBMISSION)
    envelope = read_payload(as_github_returns_it(write_payload(body, token)))
    assert (envelope.submission, envelope.token) == (SUBMISSION, token)
    assert envelope.audience == "runferry:" + hashlib.sha256(body.encode()).hexdigest()


@pytest.mark.parametrize("version", [1, 2])
def test_the_payload_of_an_older_client_is_read(version):
    assert read_payload(with_fields() | {"version": version}).submission == SUBMISSION


def test_fields_of_a_newer_client_are_ignored():
    assert read_payload(with_fields(new=1) | {"newer": 2}).submission == SUBMISSION


BAD = {
    "nothing": (None, "not valid"),
    "a list": ([1], "not valid"),
    "not JSON": ("{", "Invalid JSON"),
    "half a character": ("\ud800", "not JSON"),
    "deep": ("[" * 50_000, "Invalid JSON"),
    "no version": ({}, "version: Field required"),
    "version true": ({"version": True}, "version"),
    "a newer version": ({"version": 4, "other": 1}, "version 4"),
    "no body": ({"version": 1}, "body: Field required"),
    "a token that is no text": (with_fields() | {"token": 5}, "token"),
    "not base64": ({"version": 1, "body": "é"}, "not gzip"),
    "not gzip": ({"version": 1, "body": "AAAA"}, "not gzip"),
    "cut short": ({"version": 1, "body": with_fields()["body"][:40]}, "not gzip"),
    "too large": ({"version": 1, "body": "A" * 60_000}, "limit is 60,000"),
    "too large inflated": (with_body(b" " * 5_000_000), "inflates to more than"),
    "not UTF-8": (with_body(b'{"id": "\xff"}'), "Invalid JSON"),
    "a path for an id": (with_fields(id="../../../etc"), "id: String should match"),
    "an id with a line end": (with_fields(id="0123456789ab\n"), "id: String should match"),
    "a time that never comes": (with_fields(accept_by=float("nan")), "accept_by"),
}


@pytest.mark.parametrize(("raw", "message"), BAD.values(), ids=BAD)
def test_a_bad_payload_is_refused_with_the_reason(raw, message):
    with pytest.raises(InputError, match=message):
        read_payload(raw)


@pytest.mark.parametrize("text", [noise(1, 100_000), " " * 2_000_000], ids=["compressed", "inflated"])
def test_a_request_too_large_to_post_names_its_largest_file(text):
    with pytest.raises(InputError, match=r"largest file is big\.sub"):
        write_body(SUBMISSION.model_copy(update={"files": {"ci.yml": "", "big.sub": text}}))
