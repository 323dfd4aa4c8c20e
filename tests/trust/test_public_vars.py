"""A reader of a public repository learns no token that a workflow passed in the wrong place."""

import json

import pytest

from runferry.errors import InputError
from runferry.model.common.credentials import credentials_in
from runferry.model.data.submission import Submission
from runferry.model.protocol.payload import read_payload
from runferry.model.protocol.sealing import PrivateKey, open_contents, seal_contents

TOKEN = "hf_" + "a1" * 17
RUN_FILE = json.dumps({"name": "ci", "jobs": {"a": {"run": 'echo "$HF_TOKEN ${#PLAIN}"; exit 1'}}})
SUBMISSION = Submission(id="request-1", queue="q", accept_by=1, file="f", files={"f": "é"}, vars={"A": "b"})


@pytest.mark.parametrize(
    ("text", "is_credential"),
    [
        (TOKEN, True),
        (f"https://x:ghs_{'A' * 36}@github.com/a/b", True),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG\n-----END RSA PRIVATE KEY-----", True),
        ("grep -- '-----BEGIN PRIVATE KEY-----' file", False),
        ("<|endoftext|>", False),
        ("hf_transfer", False),
        (f"task-{'0' * 48}", False),
        (f"ghcr.io/acme/jax@sha256:{'a' * 64}", False),
    ],
)
def test_a_credential_is_known_by_its_value(text, is_credential):
    assert bool(credentials_in(text)) == is_credential


def test_sealed_contents_open_only_for_their_own_request_and_repository():
    key = PrivateKey.generate()
    posted = seal_contents(key.public, SUBMISSION, "Acme/Jax")
    assert (posted.files, posted.vars) == ({}, {})
    assert open_contents([key], posted, "acme/jax") == SUBMISSION
    for submission, repository in (
        (posted, "other/jax"),
        (posted.model_copy(update={"id": "b"}), "acme/jax"),
    ):
        with pytest.raises(InputError, match="another request or repository"):
            open_contents([key], submission, repository)
    with pytest.raises(InputError, match="which the daemon lacks"):
        open_contents([PrivateKey.generate()], posted, "acme/jax")


@pytest.mark.slow
async def test_with_a_key_no_var_shows_in_the_request_or_its_checks(stack):
    client = await stack.run(RUN_FILE, "--var", f"HF_TOKEN={TOKEN}", "--var", "PLAIN=not-for-all")

    assert client.log("a").startswith("*** 11\n")
    await stack.completed("runferry / ci / a")
    [deployment] = stack.github.deployments()
    public = [read_payload(deployment.payload), *stack.github.checks()]
    assert not [each for each in map(repr, public) if TOKEN in each or "not-for-all" in each]


@pytest.mark.slow
async def test_without_a_key_a_token_is_refused_but_a_name_is_not(stack):
    no_key = {"RUNFERRY_PUBLIC_KEY": ""}
    refused = await stack.run(RUN_FILE, "--var", f"HF_TOKEN={TOKEN}", env=no_key)
    assert (refused.code, stack.github.deployments()) == (2, [])
    assert "`secrets`" in refused.output and TOKEN not in refused.output

    assert (await stack.run(RUN_FILE, "--var", "HF_TOKEN=</s>", env=no_key)).log("a").startswith("</s> 0\n")
