"""The contract catches what it is there to catch."""

import json

import graphql
import pytest

from runferry.sandbox.http.wire import HttpRequest, reply
from runferry.sandbox.routes.graphql import schema
from tests.support import descriptions
from tests.support.contract import Contract
from tests.support.github import NOT_VALIDATED, new_sandbox, validated

REPO = "/repos/sandbox/repo"
REFUSAL = reply({"message": "No"}, 422)
LIMITS = {"query": "{rateLimit {used}}"}
UPDATE = "mutation($a: UpdateCheckRunInput!) {updateCheckRun(input: $a) {clientMutationId}}"


@pytest.fixture
def published():
    return descriptions.load() or pytest.skip(NOT_VALIDATED)


@pytest.mark.parametrize(
    ("line", "body", "answer", "problem"),
    [
        (f"GET {REPO}/deployment", None, REFUSAL, "request: no such route"),
        (f"GET {REPO}/deployments?state=queued", None, REFUSAL, "request: no such parameter: state"),
        (f"GET {REPO}/issues?state=opened", None, REFUSAL, "'opened' is not one of"),
        (f"POST {REPO}/deployments", {}, REFUSAL, "request: $: 'ref' is a required property"),
        (f"POST {REPO}/deployments", {"ref": "a", "automerge": False}, REFUSAL, "no such key: automerge"),
        (f"PATCH {REPO}/check-runs/1", {"conclusion": None}, REFUSAL, "request: $.conclusion"),
        (f"GET {REPO}/deployments/1", None, reply({"id": 1}), "is a required property"),
        (f"GET {REPO}/deployments/1", None, reply({}, 201), "reply: no such status"),
        ("POST /graphql", {"query": "{rateLimit {left}}"}, reply({}), "Cannot query field 'left'"),
        ("POST /graphql", {"query": UPDATE, "variables": {"a": {}}}, reply({}), "checkRunId"),
        ("POST /graphql", LIMITS, reply({"data": {"rateLimit": {"used": None}}}), "reply: differs"),
    ],
)
def test_a_mismatch_is_named(published, line, body, answer, problem):
    contract = Contract(new_sandbox())
    contract.record(
        HttpRequest.parse(*line.split(), {}, b"" if body is None else json.dumps(body).encode()), answer
    )
    assert problem in "\n".join(contract.mismatches())


async def test_a_mismatch_fails_the_test(published):
    with pytest.raises(pytest.fail.Exception, match="no such route"), validated(new_sandbox()) as sandbox:
        await sandbox.handle("GET", f"{sandbox.api_url}/repos/sandbox/repo/nothing")


def test_without_npm_validation_is_left_out_aloud_but_never_in_ci(monkeypatch):
    monkeypatch.setattr(descriptions, "load", lambda: None)
    monkeypatch.delenv("CI", raising=False)
    with pytest.warns(UserWarning, match="Left out"), validated(new_sandbox()):
        pass
    monkeypatch.setenv("CI", "true")
    with pytest.raises(AssertionError, match="Left out"), validated(new_sandbox()):
        pass


def test_whatever_the_sandboxs_schema_takes_githubs_takes_too(published):
    changes = graphql.find_breaking_changes(schema(), published[1])
    assert [change.description for change in changes] == []
