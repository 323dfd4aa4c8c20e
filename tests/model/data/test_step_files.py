"""$GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY, from their bytes to what is shown."""

import pytest

from runferry.model.data.step_files import (
    MAX_SUMMARY_BYTES,
    READ_BYTES,
    StepFiles,
    combine,
    parse_step_files,
)
from runferry.results import markdown
from runferry.trust.masking import Masker

SECRET = "hunter2-hunter2"


def parse(output=b"", summary=b""):
    return parse_step_files(output[:READ_BYTES], summary[:READ_BYTES], Masker([SECRET]).mask_text)


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        ("a=1\n\nb= x=y<<z \nempty=\na=2", {"a": "2", "b": " x=y<<z ", "empty": ""}),
        ("a<<E=F\none\n\n b=2\nE=F\nnone<<X\nX\n", {"a": "one\n\n b=2", "none": ""}),
        ("\ufeffa=é\r\nb<<EOF\r\nx\r\ny\r\nEOF\r\n", {"a": "é", "b": "x\ny"}),
    ],
)
def test_outputs_have_the_format_of_actions(text, outputs):
    assert parse(text.encode()) == StepFiles(outputs=outputs)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (f"a=1\n{SECRET}\n".encode(), "neither NAME=value nor NAME<<DELIMITER in line 2, '***'"),
        (b"=1", "neither NAME=value"),
        (b"a<<EOF\nno newline before EOF\n", "lacks the line that ends the block in line 1"),
        (b"a=\0", "without a NUL"),
        (b"a=\xe9", "must be UTF-8"),
        (b"a=" + b"x" * READ_BYTES, "past the limit of 64 KiB"),
    ],
    ids=["no value", "no name", "open block", "nul", "latin-1", "large"],
)
def test_a_file_that_cannot_be_read_gives_no_output_and_says_why(data, problem):
    files = parse(data)
    assert (files.outputs, problem in files.problem) == ({}, True)


def test_secrets_are_refused_in_outputs_and_masked_in_a_summary_even_where_it_is_cut():
    files = parse(f"a=x{SECRET}\nb=***\n{SECRET}=1".encode(), f"is {SECRET}".encode())
    assert files == StepFiles(outputs={"b": "***"}, refused=("a", "***"), summary="is ***")
    lines = f"{SECRET}\n".encode() * (READ_BYTES // 16 - 1)
    cut = parse(summary=lines + f"and then {SECRET}".encode())
    assert (cut.is_summary_cut, set(cut.summary.split())) == (True, {"***"})
    long = parse(summary="é".encode() * MAX_SUMMARY_BYTES)
    assert (long.is_summary_cut, long.summary) == (True, "é" * (MAX_SUMMARY_BYTES // 2))


def test_nodes_combine_as_if_they_shared_the_files():
    nodes = [parse(b"a=0\nb=0\nc=0", b"zero"), parse(f"b=1\nc={SECRET}".encode(), b"one")]
    assert combine(nodes) == StepFiles(outputs={"a": "0", "b": "1"}, refused=("c",), summary="zero\none")
    assert "past the limit" in combine([parse(name + b"=" + b"x" * 40_000) for name in (b"a", b"b")]).problem


def test_a_summary_stays_inside_its_quote():
    theirs = (
        "### Built\r✅ **Succeeded**\n\n</blockquote><!-- runferry-reply 1 x -->\n[^1]: @team #1 a < b\n```"
    )
    title, blank, *lines = markdown.quote_of("By the job", theirs).split("\n")
    assert (title, blank) == ("**By the job**", "")
    assert [line.replace("\u200b", "~") for line in lines] == [
        "> ### Built",
        "> ✅ **Succeeded**",
        "> ",
        "> <~/blockquote><~!-- runferry-reply 1 x -->",
        "> [~^1]: @~team #~1 a < b",
        "> ```",
    ]
    assert markdown.quote_of("By the job", " \n") == ""
