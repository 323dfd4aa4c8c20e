"""Relaying logs, and what is written to --out and to a workflow's files."""

import json
import re

import pytest

from runferry.client.following.relay import Relay
from runferry.client.output import step
from runferry.client.output.actions_view import ActionsView
from runferry.client.output.out import OutFolder
from runferry.client.output.view import View
from runferry.errors import InputError
from runferry.model.data import outcome
from runferry.model.protocol.reply import JobReport, Reply, Tail


def job(name="a", conclusion=None, **fields):
    phase = "done" if conclusion else "submitting"
    return JobReport(**{"name": name, "slug": name, "phase": phase, "conclusion": conclusion} | fields)


def reply(*jobs, **tails):
    return Reply(request="r", jobs=jobs, tails={slug: Tail(*tail) for slug, tail in tails.items()})


def logged(capsys):
    return [line[4:] for line in capsys.readouterr().out.splitlines() if line.startswith("a | ")]


TAILS = {
    "overlapping": ([(0, "1\n2\n"), (1, "2\n3\n"), (0, "1\n2\n3\n")], 3, ["1", "2", "3"]),
    "a gap": ([(0, "1\n"), (4, "5\n")], 5, ["1", "[runferry: lines 2 to 4 skipped]", "5"]),
    "a late start": ([(1, "2\n")], 2, ["[runferry: line 1 skipped]", "2"]),
    "an end that had no room": ([(0, "1\n")], 9, ["1", "[runferry: lines 2 to 9 skipped]"]),
    "a line that is still growing": ([(0, "1\n10%"), (0, "1\n100%\n")], 2, ["1", "100%"]),
    "no last line end": ([(0, "1\n2")], 1, ["1", "2"]),
    "empty lines": ([(0, "\n\n")], 2, ["", ""]),
}


@pytest.mark.parametrize(("tails", "lines", "expected"), TAILS.values(), ids=TAILS)
def test_each_line_is_shown_once_and_gaps_are_named(tails, lines, expected, capsys, tmp_path):
    relay = Relay(View(), OutFolder(tmp_path))
    for tail in tails:
        relay.take_reply(reply(job(), a=tail))
    for _ in range(2):
        relay.take_reply(reply(job("a", "success", log_lines=lines), a=tails[-1]))
    assert logged(capsys) == expected
    assert (tmp_path / "a/log.txt").read_text().splitlines() == expected


@pytest.mark.parametrize("storage_fails", [False, True])
def test_storage_fills_what_tails_would_skip(storage_fails, capsys):
    relay = Relay(View(), None)
    relay.from_storage = True
    relay.take_lines("a", 0, ["1"])
    relay.take_reply(reply(job("a", "success", log_lines=3), a=(2, "3\n")))
    if storage_fails:
        relay.from_storage = False
    else:
        relay.take_lines("a", 1, ["2", "3"])
    relay.catch_up()
    middle = "[runferry: line 2 skipped]" if storage_fails else "2"
    shown = capsys.readouterr().out.splitlines()
    assert shown == ["a | 1", f"a | {middle}", "a | 3", "runferry: a: success"]


def as_the_runner_reads_it(output):
    """The commands that it would obey, and the lines of each group."""
    commands, groups, group, token = [], {}, None, None
    assert "##[" not in output
    for line in re.split(r"\r\n?|\n", output):
        match = re.match(r"\s*::(.*?)::(.*)", line)
        name, value = match.groups() if match else (None, None)
        if token and name == token:
            token = None
        elif token or name is None:
            groups.setdefault(group, []).append(line)
        elif name == "stop-commands":
            token = value
        elif name == "group":
            assert group is None and value not in groups
            group = value
        elif name == "endgroup":
            group = None
        else:
            commands.append(name)
    assert token is group is None
    return commands, groups


def test_in_a_workflow_each_job_has_one_group_and_the_first_is_live(capsys):
    view = ActionsView()
    relay = Relay(view, None)
    relay.take_reply(reply(job("a"), job("b"), job("c"), a=(0, "a1\n"), b=(0, "b1\n"), c=(0, "c1\n")))
    relay.take_reply(reply(job("b", "failure"), a=(1, "a2\n"), b=(1, "b2\n")))
    early = capsys.readouterr().out
    assert early.splitlines()[2:] == ["a1", "a2", "runferry: b: failure"]
    relay.take_reply(reply(job("a", "success"), c=(1, "c2\n")))
    later = capsys.readouterr().out
    assert "c2" in later.splitlines()
    view.close()
    commands, groups = as_the_runner_reads_it(early + later + capsys.readouterr().out)
    assert commands == ["error"]
    for name in "abc":
        assert [line for line in groups[name] if not line.startswith("runferry")] == [f"{name}1", f"{name}2"]


def test_nothing_from_a_job_is_a_workflow_command(capsys):
    text = "::add-mask::x\n  ::endgroup::\rsee ##[warning]y%0A::notice::z"
    fields = {"name": text, "reason": text, "details": text, "notes": [text], "waiting_for": text}
    fields["failures"] = [outcome.TestCase(name=text, message=text)]
    view = ActionsView()
    relay = Relay(view, None)
    for slug, conclusion in [("a", "success"), ("b", "failure")]:
        named = fields | {"name": f"{text} {slug}", "slug": slug}
        relay.take_reply(reply(job(**named, phase="queued")))
        relay.take_reply(reply(job(**named, conclusion=conclusion), **{slug: (0, text + "\n")}))
    view.fail(text)
    output = capsys.readouterr()
    assert as_the_runner_reads_it(output.out + output.err)[0] == ["error", "error title=runferry"]


ENDED = job(
    "te (8, unittest)",
    "timed_out",
    slug="te-8-unittest",
    matrix={"gpus": 8, "test": "unittest"},
    cause="job",
    reason="Hit its limit | <b>@ada</b>",
    state="TIMEOUT",
    exitcode=0,
    target="dgx",
    native_id="4711",
    attempts=1,
    queued_seconds=12,
    run_seconds=1800,
    tests={"total": 9, "passed": 8, "skipped": 1},
)


def test_out_has_the_documented_files(tmp_path):
    OutFolder(tmp_path).write_results(
        Reply(request="r", conclusion="failure", jobs=[ENDED, job("b", "skipped")])
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["version"], result["request"], result["conclusion"]) == (1, "r", "failure")
    assert result["jobs"][0] == {
        "name": "te (8, unittest)",
        "slug": "te-8-unittest",
        "matrix": {"gpus": 8, "test": "unittest"},
        "conclusion": "timed_out",
        "cause": "job",
        "reason": ENDED.reason,
        "error": "",
        "reused_from": None,
        "outputs": {},
        "nodes": [],
        "state": "TIMEOUT",
        "exitcode": 0,
        "target": "dgx",
        "native_id": "4711",
        "attempts": 1,
        "queued_seconds": 12,
        "run_seconds": 1800,
        "tests": {"total": 9, "passed": 8, "failed": 0, "errors": 0, "skipped": 1},
    }
    always = {"log.txt", "artifacts", "status.json"}
    assert {path.name for path in (tmp_path / "b").iterdir()} == always
    assert {path.name for path in (tmp_path / ENDED.slug).iterdir()} == always | {"sitrep.json", "badge.json"}


@pytest.mark.parametrize("slug", ["../up", "/etc/x", "..", "result.json", "", "x" * 300])
def test_a_slug_cannot_lead_out_of_the_folder(tmp_path, slug):
    OutFolder(tmp_path / "out").write_results(reply(job("a", "success", slug=slug)))
    (status,) = tmp_path.rglob("status.json")
    assert status.parents[1] == tmp_path / "out"


def test_earlier_verdicts_are_removed_at_the_start_and_nothing_else(tmp_path):
    OutFolder(tmp_path).write_results(Reply(request="r", conclusion="success", jobs=[ENDED]))
    own = tmp_path / "mine" / "status.json"
    own.parent.mkdir()
    own.touch()
    OutFolder(tmp_path)
    assert list(tmp_path.rglob("*.json")) == [own]


@pytest.mark.parametrize("earlier", ["", "[]", '{"jobs": [{"slug": 1}]}'])
def test_a_damaged_result_is_removed_and_a_bad_folder_refused(tmp_path, earlier):
    (tmp_path / "result.json").write_text(earlier)
    assert not OutFolder(tmp_path).result_file.exists()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--out"):
        OutFolder(tmp_path / "file")


def test_a_step_gets_outputs_and_a_summary(tmp_path):
    env = {"GITHUB_OUTPUT": tmp_path / "outputs", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    step.report(
        env, Reply(request="r", conclusion="failure\nx=y", jobs=[ENDED, ENDED]), "https://c.test", None
    )
    outputs = dict(line.split("=", 1) for line in env["GITHUB_OUTPUT"].read_text().splitlines())
    assert (outputs["tests-total"], outputs["tests-passed"], outputs["tests-failed"]) == ("18", "16", "0")
    assert "x" not in outputs
    summary = env["GITHUB_STEP_SUMMARY"].read_text()
    assert "| te (8, unittest) | timed out | 8 passed, 1 skipped | 12s | 30m 00s |" in summary
    assert "<b>" not in summary and "@ada" not in summary


def test_a_failed_jobs_error_and_the_lines_around_it_stand_outside_its_group(capsys):
    view, failed = ActionsView(), job(conclusion="failure", reason="Exited with code 1", error="KeyError: 1")
    view.log(failed, ["training"])
    view.job_ended(failed.model_copy(update={"excerpt": "::add-mask::x\nKeyError: 1"}))
    view.close()
    after_group = capsys.readouterr().out.partition("::endgroup::\n")[2]
    assert after_group == "::error::a: failure: KeyError: 1\n| ::add-mask::x\n| KeyError: 1\n"
