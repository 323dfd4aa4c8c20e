import json

import pytest

from runferry.errors import InputError
from runferry.model.data import outcome
from runferry.model.protocol.payload import pack
from runferry.model.protocol.reply import Tail, decode_reply, encode_reply, join_pages
from runferry.model.protocol.sealing import PrivateKey
from tests.support.replies import SUBMISSION, a_job, a_request, noise


def encoded(request, tails=None, now=200):
    pages = encode_reply(request, tails or {}, now)
    assert all(len(page.encode()) <= 65_535 for page in pages)
    return pages


def with_failures(name):
    cases = [outcome.TestCase(name=noise((name, n)), message=noise((n, name))) for n in range(8)]
    return a_job(name, "failure", findings=outcome.Findings(tests=outcome.TestReport(failures=cases)))


def test_a_reply_holds_each_jobs_result():
    findings = outcome.Findings(notes=("a cap",), new_baseline={"loss": 1.5})
    jobs = [a_job("a", "success", findings=findings), a_job("b", phase="queued", waiting_for="Priority -->")]
    (page,) = encoded(a_request(jobs), {"id-a": Tail(3, "é\n")})
    reply = decode_reply(page)
    first, second = reply.jobs
    assert (reply.request, reply.state, reply.conclusion) == (SUBMISSION.id, "running", None)
    assert (first.conclusion, first.exitcode, first.native_id, first.attempts) == ("success", 0, "4711", 1)
    assert (first.queued_seconds, first.run_seconds) == (10, 60)
    assert (first.notes, first.new_baseline) == (("a cap",), {"loss": 1.5})
    assert (second.phase, second.waiting_for) == ("queued", "Priority -->")
    assert reply.tails == {"a": Tail(3, "é\n")}
    assert page.count("-->") == 1


def test_only_the_client_can_read_the_link_and_the_reply_does_not_change_without_news():
    key = PrivateKey.generate()
    submission = SUBMISSION.model_copy(update={"reply_key": key.public})
    request = a_request([], submission=submission, link="https://storage.invalid/index")
    assert key.open(decode_reply(encoded(request)[0]).link) == request.link
    assert encoded(request) == encoded(request)


@pytest.mark.parametrize("key", [None, "nonsense"])
def test_without_a_usable_key_there_is_a_verdict_and_no_link(key):
    request = a_request(
        [], "success", SUBMISSION.model_copy(update={"reply_key": key}), link="https://x.invalid"
    )
    reply = decode_reply(encoded(request)[0])
    assert (reply.conclusion, reply.link) == ("success", None)


def test_tails_are_trimmed_by_whole_lines_and_failed_jobs_get_most():
    jobs = [a_job("failed", "failure"), a_job("runs"), a_job("passed", "success"), a_job("short")]
    lines = [f"{number} {noise(number)}\n" for number in range(3000)]
    tails = {job.id: Tail(100, "".join(lines[100:])) for job in jobs} | {"id-short": Tail(0, "all\nof it")}
    kept = decode_reply(encoded(a_request(jobs), tails)[0]).tails
    assert kept.pop("short") == Tail(0, "all\nof it")
    assert all(tail.text == "".join(lines[tail.first_line :]) for tail in kept.values())
    assert len(kept["failed"].text) > len(kept["runs"].text) > len(kept["passed"].text) > 500


@pytest.mark.parametrize(
    ("text", "characters", "expected"),
    [
        ("ab\ncd\n", 6, Tail(0, "ab\ncd\n")),
        ("ab\ncd\n", 4, Tail(1, "cd\n")),
        ("ab\ncd\n", 3, Tail(1, "cd\n")),
        ("ab\ncd\n", 2, Tail(1, "…d\n")),
        ("ab\ncd", 2, Tail(1, "cd")),
    ],
)
def test_a_cut_tail_keeps_its_line_numbers(text, characters, expected):
    assert Tail(0, text).cut_to(characters) == expected


def test_a_thousand_plain_jobs_take_one_page_with_the_log_of_the_one_that_failed():
    jobs = [a_job(f"shard-{n}", "failure" if n == 900 else "success") for n in range(1000)]
    (page,) = encoded(a_request(jobs, "failure"), {job.id: Tail(0, noise(job.id, 400)) for job in jobs})
    reply = decode_reply(page)
    assert len(reply.jobs) == 1000
    assert "shard-900" in reply.tails


def test_a_thousand_large_jobs_take_further_pages_only_at_the_end():
    jobs = [with_failures(noise(n, 100)) for n in range(1000)]
    (running,) = encoded(a_request(jobs))
    assert 100 < len(decode_reply(running).jobs) < decode_reply(running).job_count == 1000

    first, *further = encoded(a_request(jobs, "failure"))
    assert further == encoded(a_request(jobs, "failure"), now=999)[1:]
    assert join_pages(decode_reply(first), further[1:]) is None
    whole = join_pages(decode_reply(first), further[::-1])
    assert [job.name for job in whole.jobs] == [job.spec.name for job in jobs]
    assert len(whole.jobs[-1].failures) == 5


def test_fields_and_words_of_a_newer_daemon_are_accepted():
    data = {"request": "r", "new": 1, "jobs": [{"name": "a", "slug": "a", "phase": "dozing", "new": 1}]}
    data["tails"] = {"a": {"first_line": 0, "text": "", "new": 1}}
    assert decode_reply(f"<!-- runferry-reply 1 {pack(json.dumps(data))} -->").jobs[0].phase == "dozing"


def test_a_newer_version_asks_for_an_upgrade_and_other_text_is_no_reply():
    assert decode_reply(None) is decode_reply("words") is None
    with pytest.raises(InputError, match="upgrade"):
        decode_reply("<!-- runferry-reply 2 AAAA -->")
