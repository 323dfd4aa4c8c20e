from itertools import count

import pytest

from runferry.errors import InputError
from runferry.model.data.submission import Submission
from runferry.model.protocol.sealing import PrivateKey, open_secrets, seal, seal_secrets

KEY, OLD_KEY = PrivateKey.generate(), PrivateKey.generate()
SHA = "a" * 40
SUBMISSION = Submission(id="request-1", queue="q", accept_by=1, file="ci.yml", files={"ci.yml": "jobs:"})


def sealed_to(key):
    sealed = seal_secrets(key.public, {"TOKEN": "é\n1"}, SUBMISSION, "Acme/Jax", SHA)
    return SUBMISSION.model_copy(update={"sealed_secrets": sealed})


def test_a_key_file_is_private_is_never_overwritten_and_survives_an_editor(tmp_path):
    path = tmp_path / "sealing.key"
    KEY.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileExistsError):
        OLD_KEY.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n"))
    assert PrivateKey.load(path).open(seal(KEY.public + "\r\n", "link")) == "link"


@pytest.mark.parametrize(
    "text", ["", KEY.public, "runferry-private-key:AAAA", "runferry-private-key:é"], ids=count()
)
def test_a_file_that_is_no_private_key_is_named(tmp_path, text):
    (tmp_path / "k").write_text(text)
    with pytest.raises(InputError, match="/k is not a private sealing key"):
        PrivateKey.load(tmp_path / "k")


@pytest.mark.parametrize(
    ("public", "message"),
    [
        (KEY.public[:-5], "should be one line"),
        (KEY.to_text(), "should be one line"),
        (KEY.public.replace(KEY.id, OLD_KEY.id), "does not match its id"),
    ],
    ids=count(),
)
def test_a_miscopied_public_key_is_refused(public, message):
    with pytest.raises(InputError, match=message):
        seal(public, "text")


@pytest.mark.parametrize("key", [KEY, OLD_KEY])
def test_secrets_open_with_the_current_key_or_a_former_one(key):
    assert open_secrets([KEY, OLD_KEY], sealed_to(key), "acme/jax", SHA) == {"TOKEN": "é\n1"}


def test_secrets_sealed_to_a_retired_key_name_the_current_one():
    with pytest.raises(
        InputError, match=f"{OLD_KEY.id}, which the daemon lacks. Its public key is {KEY.public}"
    ):
        open_secrets([KEY], sealed_to(OLD_KEY), "acme/jax", SHA)


@pytest.mark.parametrize(
    ("change", "repository", "sha"),
    [
        ({"id": "request-2"}, "acme/jax", SHA),
        ({"files": {"ci.yml": "other"}}, "acme/jax", SHA),
        ({"vars": {"IMAGE": "other"}}, "acme/jax", SHA),
        ({"reply_key": OLD_KEY.public}, "acme/jax", SHA),
        ({}, "acme/other", SHA),
        ({}, "acme/jax", "b" * 40),
    ],
)
def test_secrets_cannot_be_moved(change, repository, sha):
    with pytest.raises(InputError, match="sealed for another request"):
        open_secrets([KEY], sealed_to(KEY).model_copy(update=change), repository, sha)


@pytest.mark.parametrize(
    "sealed", [KEY.id, KEY.id + ".é", seal(KEY.public, "x")[:-8], seal(KEY.public, "hunter2")], ids=count()
)
def test_damaged_secrets_are_refused_without_being_quoted(sealed):
    with pytest.raises(InputError, match=r"damaged|format") as caught:
        open_secrets([KEY], SUBMISSION.model_copy(update={"sealed_secrets": sealed}), "acme/jax", SHA)
    assert "hunter2" not in str(caught.value)
