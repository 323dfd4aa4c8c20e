import random
import re

import pytest
from markdown_it import MarkdownIt

from runferry.model.data import outcome
from runferry.model.data.outcome import Findings, Measurement, Outcome
from runferry.model.data.state import Check, Demand, Followup
from runferry.results import markdown, wording
from runferry.results.check_text import job_output, summary_output
from tests.support.replies import a_job, a_request, noise

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NASTY = "<img src=x> @octocat #12 ``` `a` | [x](http://e) **b** _c_ ~~d~~ &amp; \\\n````\n</details><h1>"
PIECES = [*"`*_[]()<>&|~\\#@!-+=.:$ \n\r\0é😀a1", "```", "&amp;", "<b>", "http://x", "1. ", "`" * 50]


def tokens(text):
    return [each for token in PARSER.parse(text) for each in (token, *(token.children or ()))]


def failed(name, reason="Exited with code 1", **fields):
    ending = Outcome(conclusion="failure", cause="job", reason=reason, state="FAILED", exitcode=1)
    return a_job(name, "failure", outcome=ending, **fields)


def with_failures(count, **case):
    cases = [outcome.TestCase(**{"name": f"test_{n}", "message": "1 != 2"} | case) for n in range(count)]
    counts = outcome.TestCounts(total=count + 5, passed=5, failed=count)
    return Findings(tests=outcome.TestReport(counts=counts, failures=cases))


def test_any_text_is_rendered_as_itself():
    for seed in range(500):
        plain = "x".join(["".join(random.Random(seed).choices(PIECES, k=12)), ""])
        for written, kind in ((markdown.text(plain), "text"), (markdown.code(plain), "code_inline")):
            _, inline, _ = PARSER.parse(written)
            assert [child.type for child in inline.children] == [kind], seed
            assert inline.children[0].content.replace("\u200b", "") == markdown.one_line(plain), seed


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_block_fits_its_bytes_and_cannot_be_left(keep_end):
    for seed in range(300):
        dice = random.Random(seed)
        limit = dice.randrange(120, 400)
        block = markdown.block("first" + "".join(dice.choices(PIECES, k=200)) + "last", limit, keep_end)
        assert len(block.encode()) <= limit, seed
        fence, *after = PARSER.parse(f"{block}\n\nafter")
        assert (fence.type, after[1].content) == ("fence", "after"), seed
        assert fence.content.endswith("last\n") if keep_end else fence.content.startswith("first"), seed


@pytest.mark.parametrize(("limit", "kept"), [(9, "ab\ncd\né\n"), (8, "cd\né\n"), (6, "cd\né\n"), (5, "é\n")])
def test_a_tail_is_cut_at_a_line(limit, kept):
    assert markdown.last_lines("ab\ncd\né\n", limit) == kept


def test_users_text_stays_text_everywhere_and_notifies_nobody():
    findings = with_failures(2, name=NASTY, message=NASTY, details=NASTY * 2).model_copy(
        update={
            "notes": [NASTY],
            "first_error": NASTY,
            "problem": NASTY + "!",
            "measurements": [Measurement(tag=NASTY, better="lower", baseline=1, value=2, problem=NASTY)],
        }
    )
    job = failed(NASTY, NASTY, findings=findings, demand=Demand(notes=[NASTY]))
    request = a_request([job], "failure", followups={"issue": Followup(summary=NASTY, url="javascript:x")})
    own = job_output(request, job, NASTY, 200)
    for text in (own.summary, own.text, summary_output(request, 200).summary):
        found = tokens(text)
        assert not {token.type for token in found} & {
            "html_inline",
            "link_open",
            "image",
            "em_open",
            "s_open",
        }
        html = {token.content.strip() for token in found if token.type == "html_block"}
        assert all(re.fullmatch(r"<details><summary>[^<>]*</summary>|</details>", each) for each in html)
        assert not any(re.search(r"@\w|(?<!&)#\d", each) for each in html)
        assert not any(re.search(r"@\w|#\d", token.content) for token in found if token.type == "text")


def test_a_failed_job_leads_with_its_cause_and_annotates_its_lines():
    job = failed("unit", "60 tests failed", findings=with_failures(60, file="tests/a.py", line=7))
    output = job_output(a_request([job]), job, "the end\n", 200)
    assert output.title == "Failed: 60 tests failed"
    assert (
        output.summary.index("60 tests failed")
        < output.summary.index("1 != 2")
        < output.summary.index("4711")
    )
    assert "the end" in output.text
    assert [(each.path, each.line) for each in output.annotations] == [("tests/a.py", 7)] * 50


def test_a_waiting_job_says_why():
    job = a_job("unit", phase="queued", waiting_for="Not enough free nodes")
    assert job_output(a_request([job]), job, "", 200).title == "Queued: Not enough free nodes"


def test_the_summary_has_times_gpu_hours_measurements_and_steps():
    gate = Measurement(tag="Steps/sec", better="higher", baseline=2, value=1.88, trend=(2, 2.02))
    check = Check(url="https://github.test/runs/1")
    job = a_job(
        "pax", "success", demand=Demand(gpus=120), findings=Findings(measurements=[gate]), check=check
    )
    job.attempts[0].location = "/nfs/ci/pax"
    followups = {"issue": Followup(status="done", summary="Closed", url="https://github.test/issues/2")}
    output = summary_output(a_request([job], "success", followups=followups), 200)
    assert "| [pax](https://github.test/runs/1) | ✅ Passed | 10s | 1m 00s | 2.00 |" in output.summary
    assert "| 2 | 1.88 | -6.0% | ▇█▁ |" in output.summary
    assert "issue: [Closed](https://github.test/issues/2)" in output.summary
    assert "`/nfs/ci/pax`" in output.summary
    assert output.text == ""


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_thousand_jobs_fit_with_the_failures_first(failures):
    check = Check(url="https://github.test/acme/jax/runs/12345678901")
    findings = with_failures(100, message="😀" * 1000, details=noise(1, 3000)).model_copy(
        update={"notes": ["<" * 900], "first_error": "Traceback: boom"}
    )
    jobs = [a_job(f"good {noise(n)}", "success", check=check) for n in range(1000 - failures)]
    jobs += [failed(f"bad {n}", f"Node {n} broke", findings=findings) for n in range(failures)]
    request = a_request(jobs, "failure")
    summary = summary_output(request, 200).summary
    assert len(summary.encode()) <= 65_535
    assert (
        summary.index("**bad 0**: Node 0 broke")
        < summary.index("| bad 0 | ❌ Failed |")
        < summary.index("Traceback: boom")
    )
    assert summary.endswith("GPU-hours")
    rows = len(re.findall(r"^\| (?:bad|\[good) ", summary, re.MULTILINE))
    assert f"### {1000 - rows} more jobs" in summary
    own = job_output(request, jobs[-1], "😀\n" * 100_000, 200)
    assert max(len(own.summary.encode()), len(own.text.encode())) <= 65_535
    assert "test_0" in own.summary


def test_the_summary_has_a_line_for_each_failed_job_then_the_table_then_folded_details_then_how_to_rerun():
    findings = with_failures(5).model_copy(update={"error": "test_0: 1 != 2"})
    jobs = [a_job("build", "success"), *(failed(f"shard {n}", findings=findings) for n in (1, 2))]
    lines = summary_output(a_request(jobs, "failure"), 200).summary.split("\n")
    assert lines[:3] == ["❌ **shard 1**: test_0: 1 != 2", "", "❌ **shard 2**: test_0: 1 != 2"]
    assert [line.split(" | ")[0] for line in lines[6:9]] == ["| shard 1", "| shard 2", "| build"]
    assert lines[10] == "<details><summary>Why shard 1 failed</summary>"
    assert lines[-3].startswith("To run it again")


@pytest.mark.parametrize(
    ("reason", "error", "title"),
    [
        ("Exited with code 1", "KeyError: 1", "KeyError: 1"),
        ("Container job of pod p-0 exited with code 2", "KeyError: 1", "KeyError: 1"),
        ("Exited with code 3", "Last output: done", "Exited with code 3. Last output: done"),
        (
            "Exited with code 137, as after signal 9",
            "Killed",
            "Killed (Exited with code 137, as after signal 9)",
        ),
    ],
)
def test_a_title_has_the_exit_code_only_where_it_adds_something(reason, error, title):
    job = failed("a", reason, findings=Findings(error=error))
    assert job_output(a_request([job]), job, "", 200).title == f"Failed: {title}"


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("assert [1] == [2]\n  At index 0 diff: 1 != 2\n  - 2\n  + 1", "assert [1] == [2]"),
        (
            "a.cc:7\nExpected equality of these values:\n  f()\n    Which is: 4",
            "Expected equality of these values: f()",
        ),
    ],
)
def test_the_line_for_failed_tests_holds_no_diff(message, shown):
    assert (
        wording.test_error(with_failures(1, message=message).tests) == f"1 of 6 tests failed: test_0: {shown}"
    )
