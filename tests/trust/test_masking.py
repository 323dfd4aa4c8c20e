import base64
import json
import random
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest

from runferry.trust.masking import Masker

SECRET = "hf_Zq8/w+R 3'x\"é?>~Tb7LmN0pVc2"
PEM = "-----BEGIN KEY-----\r\nMIIEvQIBADANBgkq\r\n  hkiG9w0BAQEFAASC\r\n}\r\n-----END KEY-----\r\n"


def stream(masker, pieces):
    output, held = b"", None
    for piece in pieces:
        data, held = masker.feed(piece, held)
        output += data
    return output + masker.flush(held)


def b64(text):
    return base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    "printed",
    [
        SECRET,
        b64(SECRET),
        quote(SECRET),
        quote(SECRET, safe=""),
        quote_plus(SECRET),
        json.dumps(SECRET)[1:-1],
        json.dumps(SECRET, ensure_ascii=False)[1:-1],
        SECRET.replace("'", "'\\''"),
    ],
)
def test_a_secret_is_masked_in_common_encodings(printed):
    assert Masker([SECRET]).mask_text(f"a {printed} z") == "a *** z"


@pytest.mark.parametrize("printed", ["p&amp;s'\"w&lt;d", "p&amp;s'&quot;w&lt;d", "p&amp;s&#x27;&quot;w&lt;d"])
def test_a_secret_is_masked_in_the_text_and_attributes_of_a_report(printed):
    assert Masker(["p&s'\"w<d"]).mask_text(f"a {printed} z") == "a *** z"


@pytest.mark.parametrize("user", ["", "c", "ci", "bot", "$oauthtoken"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_password_is_masked_inside_basic_authentication(user, encode):
    masked = Masker([SECRET]).mask_text(encode(f"{user}:{SECRET}\n".encode()).decode())
    before, after = masked.split("***")
    assert len(before) <= len(b64(user + ":"))
    assert len(after) <= 5


def test_wrapped_base64_of_a_long_secret_is_masked():
    secret = random.Random(1).randbytes(60).hex()
    assert Masker([secret]).mask_text(base64.encodebytes(secret.encode()).decode()) == "***\n***\n***\n"


def test_each_line_of_a_secret_is_masked_but_for_bare_punctuation():
    assert (
        Masker([PEM]).mask_text(PEM.replace("\r", ""))
        == "-----BEGIN KEY-----\n***\n  ***\n}\n-----END KEY-----\n"
    )


def test_a_short_secret_is_masked_and_an_empty_one_is_not():
    assert Masker(["42", "", " \n"]).mask_text("pin 42.") == "pin ***."


def test_a_secret_cut_off_by_a_kill_is_masked_but_a_likeness_is_not():
    masker = Masker([SECRET])
    assert stream(masker, [b"token " + SECRET.encode()[:20]]) == b"token ***"
    assert stream(masker, [b"done with hf"]) == b"done with hf"


def test_a_secret_split_by_a_restart_is_masked():
    raw = SECRET.encode()
    first, held = Masker([SECRET, "other"]).feed(b"a " + raw[:9], None)
    second, held = Masker(["other", SECRET]).feed(raw[9:] + b"\n", tuple(json.loads(json.dumps(held))))
    assert (first + second, held) == (b"a ***\n", None)


@pytest.mark.parametrize("now", [[], ["x"], ["rotated-0987654321"]])
def test_what_was_held_of_one_secret_never_reveals_another(now):
    _, held = Masker(["initial-1234567890"]).feed(b"initial-123456789", None)
    assert Masker(now).feed(b"\n", held) == (b"***\n", None)


def test_any_splitting_gives_the_same_output():
    for seed in range(1500):
        rng = random.Random(seed)
        secrets = ["".join(rng.choices("ab", k=rng.randint(1, 10))) for _ in range(rng.randint(1, 3))]
        text = "".join(rng.choices([*secrets, "a", "b", "a", "b", "\n", "c"], k=20)).encode()
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randint(1, 30))), len(text)]
        masker = Masker(secrets)
        output = stream(masker, [text[a:b] for a, b in pairwise(cuts)])
        assert output == stream(masker, [text]), f"seed {seed}"
        assert not any(secret.encode() in output for secret in secrets), f"seed {seed}"


def test_colour_inside_a_secret_does_not_hide_it_and_other_lines_keep_theirs():
    red = b"\x1b[01;31m\x1b[K%s\x1b[m\x1b[K"
    printed = red % b"ok" + b"\nTOKEN=" + red % b"hf_" + b"Zq8Tb7LmN0\n"

    assert stream(Masker(["hf_Zq8Tb7LmN0"]), [printed]) == red % b"ok" + b"\nTOKEN=***\n"


@pytest.mark.parametrize(
    ("common", "own"),
    [
        ("-----BEGIN CERTIFICATE-----\n-----END CERTIFICATE-----\n", "AAAABBBBCCCC\n"),
        ("[default]\n", "aws_secret_access_key = abcd\n"),
        ("apiVersion: v1\nkind: Config\nusers:\n- user:\n", "    token: abcdef\n"),
        (
            '"type": "service_account",\n"token_uri": "https://oauth2.googleapis.com/token",\n',
            '"id": "12",\n',
        ),
    ],
)
def test_a_line_that_all_files_of_a_kind_share_is_no_secret(common, own):
    assert Masker([common + own]).mask_text(common + own) == common + own.replace(own.strip(), "***")


def test_the_start_of_a_secret_stays_held_while_another_is_added():
    masker = Masker(["first-secret"])
    start, held = masker.feed(b"a first-", None)
    rest, _ = masker.including(["another-longer-secret"]).feed(b"secret b\n", held)
    assert start + rest == b"a *** b\n"


@pytest.mark.parametrize(
    ("secrets", "printed", "masked"),
    [
        (["user:hunter", "hunter2-tail"], b"a user:hunter2-tail z", b"a *** z"),
        (["user:hunter", "hunter2-tail"], b"a user:hunter2 z", b"a ***2 z"),
        (["user:hunter", "hunter2-tail"], b"a user:hunter2", b"a ***2"),
        (["user:hunter", "hunter2-tail"], b"a user:hunter2-ta", b"a ***"),
        (["12-34-12"], b"a 12-34-12-34-12-34-12 z", b"a *** z"),
        (["left", "right"], b"a leftright z", b"a ****** z"),
    ],
)
def test_secrets_that_overlap_get_one_mask_wherever_the_stream_is_cut(secrets, printed, masked):
    masker = Masker(secrets)
    for cut in range(len(printed)):
        assert stream(masker, [printed[:cut], printed[cut:]]) == masked


def test_no_byte_of_a_secret_is_left_and_no_other_is_lost():
    for seed in range(500):
        rng = random.Random(seed)
        secrets = ["".join(rng.choices("ab", k=rng.randint(2, 6))) for _ in range(3)]
        text = "".join(rng.choices([*secrets, "a", "b", "c"], k=15)) + "\n"
        found = [(at, each) for each in secrets for at in range(len(text)) if text.startswith(each, at)]
        hidden = {at + offset for at, each in found for offset in range(len(each))}
        output = stream(Masker(secrets), [each.encode() for each in text]).decode()
        assert output.replace("*", "") == "".join(each for at, each in enumerate(text) if at not in hidden)


def test_what_an_earlier_release_held_is_taken_up():
    assert Masker(["first-secret"]).feed(b"secret b\n", (249515, 6)) == (b"*** b\n", None)


def test_an_overlap_that_was_held_of_unknown_secrets_costs_no_output():
    _, held = Masker(["user:hunter", "hunter2-tail"]).feed(b"user:hunter2", None)
    assert Masker(["rotated"]).feed(b" next line\n", held) == (b"*** next line\n", None)
