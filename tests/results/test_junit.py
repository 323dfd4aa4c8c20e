import json
import os
import shutil
import subprocess

import pytest
import typer

from runferry.cli.results import command
from runferry.errors import InputError
from runferry.model.data import plan
from runferry.results.reports import junit
from runferry.results.reports.places import RepositoryFiles
from runferry.results.reports.reading import ReportFile, read_reports
from tests.support.lab import OUTSIDE

PASS, FAIL = '<testcase classname="C" name="t"/>', '<testcase classname="C" name="t"><failure/></testcase>'
GO = '<properties><property name="go.version" value="go1.19"/></properties>'


def suite(body, attributes=""):
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuite {attributes}>{body}</testsuite>\n'


@pytest.fixture
def read(tmp_path):
    def read(*contents, sources=(), **limits):
        files = [ReportFile(f"{n}.xml", tmp_path / f"{n}.xml") for n in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_reports(
            files, plan.TestsSpec(files=["*.xml"], **limits), lambda: RepositoryFiles(sources)
        )

    return read


def counts(reading):
    found = reading.report.counts
    assert found.total == found.passed + found.failed + found.errors + found.skipped
    return found.passed, found.failed, found.errors, found.skipped


@pytest.mark.skipif(not OUTSIDE.exists(), reason="needs other projects' reports")
def test_other_projects_reports_have_the_counts_that_those_projects_give(read):
    for name, expected in json.loads((OUTSIDE / "junit/expected.json").read_text()).items():
        reading = read((OUTSIDE / "junit" / name).read_bytes())
        assert counts(reading) == tuple(expected[key] for key in ("passed", "failed", "errors", "skipped")), (
            name
        )
        assert reading.unreadable == ()


SHAPES = {
    "totals disagree": (suite(PASS + FAIL, 'tests="9" failures="0"'), (1, 1, 0, 0)),
    "an error that no case shows": (suite(PASS, 'tests="2" errors="1"'), (1, 0, 1, 0)),
    "the root alone claims it": (f'<testsuites failures="1"><testsuite>{PASS}</testsuite></testsuites>', (1, 0, 1, 0)),
    "claimed at two levels": (suite(f'<testsuite errors="1">{PASS}</testsuite>', 'errors="1"'), (1, 0, 1, 0)),
    "a rerun explains the totals": (suite(f"<testsuite>{GO}{FAIL}{PASS}</testsuite>", 'failures="1"'), (1, 0, 0, 0)),
    "Surefire's rerun explains them": (suite("<testcase><flakyError/></testcase>", 'errors="1"'), (1, 0, 0, 0)),
    "a rerun explains only some": (suite(GO + FAIL + PASS, 'failures="1" errors="1"'), (1, 0, 1, 0)),
    "nested": (suite(f'<testsuite tests="1">{PASS}</testsuite>', 'tests="1"'), (1, 0, 0, 0)),
    "totals only, nested": (suite('<testsuite tests="3" errors="1"/>', 'tests="3" errors="1"'), (2, 0, 1, 0)),
    "the suite itself broke": (suite(PASS + '<error message="fixture"/>'), (1, 0, 1, 0)),
    "one name for two tests": (suite(FAIL + PASS), (1, 1, 0, 0)),
    "nested cases": (suite(f"<testcase>{PASS}<failure/></testcase>"), (2, 1, 0, 0)),
    "GoogleTest disabled": (suite('<testcase status="notrun" result="suppressed"/>'), (0, 0, 0, 1)),
    "CTest skip": (suite('<testcase status="notrun"><skipped message="SKIP"/></testcase>'), (0, 0, 0, 1)),
    "CTest lacks the program": (
        suite('<testcase status="notrun"><skipped message="Unable to find executable"/></testcase>'),
        (0, 0, 1, 0),
    ),
    "Surefire reran in vain": (suite('<testcase time="1,234.5"><failure/><rerunFailure/></testcase>'), (0, 1, 0, 0)),
    "Go reran in vain": (suite(GO + FAIL + FAIL), (0, 1, 0, 0)),
    "pytest failed on one of two workers": (suite(FAIL + PASS, 'name="pytest"'), (0, 1, 0, 0)),
    "pytest's rerun under junit_suite_name": (
        f'<testsuites name="pytest tests"><testsuite name="gpu">{PASS}{PASS}</testsuite></testsuites>', (1, 0, 0, 0)
    ),
    "BOM and CRLF": ("\ufeff" + suite(PASS).replace("\n", "\r\n"), (1, 0, 0, 0)),
    "Latin-1": (suite('<testcase name="é"/>').replace("UTF-8", "ISO-8859-1").encode("latin-1"), (1, 0, 0, 0)),
}  # fmt: skip


@pytest.mark.parametrize(("content", "expected"), SHAPES.values(), ids=SHAPES)
def test_counts_the_cases(read, content, expected):
    reading = read(content)
    assert (counts(reading), reading.unreadable) == (expected, ())


@pytest.mark.parametrize(
    "body",
    [
        '<testcase classname="C" name="t"><flakyFailure message="first"><stackTrace/></flakyFailure></testcase>',
        GO + FAIL + PASS,
    ],
    ids=["Surefire", "gotestsum"],
)
def test_a_pass_on_a_rerun_is_passed_and_flaky(read, body):
    reading = read(suite(body))
    assert (counts(reading), reading.problem) == ((1, 0, 0, 0), None)
    assert ([case.name for case in reading.report.flaky], reading.report.failures) == (["C.t"], ())


def item(name, tests=1, skipped=0, failures=0):
    """A case as ReTestItems writes it."""
    counts = f'tests="{tests}" skipped="{skipped}" failures="{failures}" errors="0"'
    return f'<testcase name="{name}" {counts}>{"<error/>" if failures else ""}</testcase>'


def reframe(*rounds):
    suites = (
        f'<testsuite package="reframe" id="{n}" failures="{body.count("<failure")}">{body}</testsuite>'
        for n, body in enumerate(rounds)
    )
    return f"<testsuites>{''.join(suites)}</testsuites>"


def test_a_case_whose_own_counts_show_only_skips_is_skipped(read):
    assert read(suite(item("a", skipped=1))).problem == "No test passed: all 1 were skipped"
    assert counts(read(suite(item("a", tests=3, skipped=1)))) == (1, 0, 0, 0)


@pytest.mark.parametrize(
    ("content", "expected", "flaky"),
    [
        (suite(item("a", failures=1) + item("a"), 'failures="1"'), (1, 0, 0, 0), ["a"]),
        (suite(item("a", failures=1) * 2, 'failures="2"'), (0, 0, 1, 0), []),
        (reframe(FAIL, FAIL, PASS), (1, 0, 0, 0), ["C.t"]),
        (reframe(FAIL, FAIL), (0, 1, 0, 0), []),
        (reframe(PASS, FAIL), (0, 1, 0, 0), []),
        (f"<testsuites>{reframe(FAIL)}{reframe(PASS)}</testsuites>", (1, 1, 0, 0), []),
    ],
    ids=[
        "ReTestItems",
        "ReTestItems in vain",
        "ReFrame",
        "ReFrame in vain",
        "a later failure",
        "two sessions",
    ],
)
def test_a_pass_on_a_retry_of_reframe_or_retestitems_is_flaky(read, content, expected, flaky):
    reading = read(content)
    assert (counts(reading), [case.name for case in reading.report.flaky]) == (expected, flaky)


def test_catch2s_expected_failure_is_skipped_unless_the_totals_show_a_real_one(read):
    expected = '<testcase><skipped message="TEST_CASE tagged with !mayfail"/><failure/><error/></testcase>'
    assert counts(read(suite(expected + PASS, 'failures="0"'))) == (1, 0, 0, 1)
    assert counts(read(suite(expected + FAIL, 'failures="1"'))) == (0, 1, 0, 1)
    assert counts(read(suite(expected + PASS, 'failures="1"'))) == (1, 0, 1, 1)


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs CTest")
def test_a_test_that_ctest_could_not_start_is_an_error(read, tmp_path):
    tests = {
        "passes": ("true", "TIMEOUT 60"),
        "skips": ("false", "SKIP_RETURN_CODE 1"),
        "disabled": ("false", "DISABLED TRUE"),
        "no_folder": ("true", "WORKING_DIRECTORY /nonesuch/folder"),
        "no_program": ("nonesuch", "TIMEOUT 60"),
        "no_file": ("true", "REQUIRED_FILES nonesuch"),
    }
    (tmp_path / "CTestTestfile.cmake").write_text(
        "".join(
            f"add_test({name} {program})\nset_tests_properties({name} PROPERTIES {properties})\n"
            for name, (program, properties) in tests.items()
        )
    )
    subprocess.run(["ctest", "--output-junit", "made.xml"], cwd=tmp_path, capture_output=True, check=False)
    reading = read((tmp_path / "made.xml").read_bytes())
    assert counts(reading) == (1, 0, 3, 2)
    assert [case.name for case in reading.report.failures] == ["no_folder", "no_program", "no_file"]


def test_one_nodes_pass_does_not_hide_anothers_failure(read):
    reading = read(suite(GO + FAIL), suite(GO + PASS), suite(GO + PASS))
    assert counts(reading) == (2, 1, 0, 0)
    assert reading.problem == "1 of 3 tests failed: C.t"


PROBLEMS = {
    "no file": ([], {}, "No test report matches *.xml"),
    "a rank wrote none": ([suite(PASS)], {"min_files": 2}, "Only 1 test report of 2 (min-files)"),
    "a rank ran none": ([suite(PASS), suite("")], {"min_files": 2}, "*.xml, not counting 1 with no tests"),
    "a rank's pytest ran none": (
        [suite(PASS), "no tests ran in 0.01s\n"],
        {"min_files": 2},
        "Only 1 test report",
    ),
    "a hole of NULs": ([suite(PASS + "\0" * 9)], {}, "a NUL"),
    "too few": ([suite(PASS)], {"min_tests": 2}, "Only 1 test ran, of at least 2 (min-tests)"),
    "zero tests": ([suite("")], {}, "No tests ran"),
    "zero tests, where all may skip": ([suite("")], {"min_tests": 0}, "No tests ran"),
    "a failure, where all may skip": ([suite(FAIL)], {"min_tests": 0}, "1 of 1 test failed"),
    "all skipped": ([suite("<testcase><skipped/></testcase>")], {}, "No test passed"),
    "empty": ([suite(PASS), ""], {}, "Cannot read 1.xml: it is empty"),
    "cut short": ([suite(PASS)[:-8]], {}, "Cannot read 0.xml: the XML is cut short"),
    "two in one": ([suite(PASS) + suite(FAIL)], {}, "Cannot read 0.xml: the XML is not well-formed"),
    "other XML": (['<?xml version="1.0"?><coverage/>'], {}, "its root is <coverage>"),
    "other text": (["hello\n"], {}, "Cannot read 0.xml: it holds no JUnit XML"),
    "encoding": ([suite(PASS).replace("UTF-8", "nonesuch")], {}, "its encoding cannot be read"),
    "entities": (['<!DOCTYPE t [<!ENTITY a "b">]><testsuite>&a;</testsuite>'], {}, "declares XML entities"),
    "deep": (["<testsuite>" * 500], {}, "nested more than 200 deep"),
}


@pytest.mark.parametrize(("contents", "limits", "problem"), PROBLEMS.values(), ids=PROBLEMS)
def test_names_why_the_job_fails(read, contents, limits, problem):
    assert problem in read(*contents, **limits).problem


def test_with_min_tests_0_all_tests_may_skip(read):
    assert read(suite("<testcase><skipped/></testcase>"), min_tests=0).problem is None


@pytest.mark.parametrize("escape", ["\x1b", "&#27;", "&#x1B;", "&#x001b;"])
@pytest.mark.parametrize("read_bytes", [1, 7, 1 << 18])
def test_colour_and_other_control_codes_are_left_out(read, monkeypatch, escape, read_bytes):
    monkeypatch.setattr(junit, "_READ_BYTES", read_bytes)
    text = f"{escape}[1;31mred{escape}[0m\x08&#0;&#x7; &amp; &#233;&#10;next"
    reading = read(suite(f'<testcase name="t"><failure message="{text}">{text}</failure></testcase>'))
    [failure] = reading.report.failures
    assert (failure.message, failure.details, reading.unreadable) == (*["red & é\nnext"] * 2, ())


def test_refuses_a_tag_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(junit, "MAX_TAG_BYTES", 1 << 20)
    assert "one tag is longer than 1 MiB" in read(suite(f'<testcase name="{"x" * 2_000_000}"/>')).problem


def test_bazels_log_explains_a_failure_without_text(read):
    body = '<testcase name="t"><error message="exited 1"/></testcase><system-out>No module x</system-out>'
    [failure] = read(suite(body)).report.failures
    assert (failure.message, failure.details) == ("exited 1", "No module x")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("tests/test_a.py:12: AssertionError", ("tests/test_a.py", 12)),
        ('File "/nfs/ci/work/tests/test_a.py", line 3, in f', ("tests/test_a.py", 3)),
        ("at org.junit.Assert.fail(Assert.java:89)\nat x.ATest.bad(ATest.java:4)", ("src/x/ATest.java", 4)),
        ("../src/g.cc:3\nExpected equality", ("src/g.cc", 3)),
        ("/opt/venv/lib/python3.11/site-packages/x/utils.py:5: Error", (None, None)),
        ("a_test.go:4: want 1", (None, None)),
        ("/etc/other.py:1: Error", (None, None)),
    ],
)
def test_places_a_failure_only_in_a_file_of_the_repository(read, text, place):
    sources = ["tests/test_a.py", "src/x/ATest.java", "src/g.cc", "utils.py", "p/a_test.go", "q/a_test.go"]
    [failure] = read(
        suite(f"<testcase><failure>{text}</failure></testcase>"), sources=sources
    ).report.failures
    assert (failure.file, failure.line) == place


def test_the_command_prints_json_and_exits_with_1_for_a_failure(tmp_path, capsys):
    report = tmp_path / "report"
    report.write_text(suite(PASS + FAIL))
    with pytest.raises(typer.Exit) as ended:
        command([report, report], as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert [printed[key] for key in ("total", "passed", "failed", "errors", "skipped")] == [2, 1, 1, 0, 0]
    assert (printed["failures"][0]["name"], ended.value.exit_code) == ("C.t", 1)


@pytest.mark.parametrize(("make", "cause"), [(str, "No such file"), (os.mkfifo, "not a regular file")])
def test_the_command_names_a_file_that_it_cannot_read(tmp_path, make, cause):
    make(tmp_path / "a.xml")
    with pytest.raises(InputError, match=f"a.xml: .*{cause}"):
        command([tmp_path / "a.xml"])


@pytest.mark.parametrize(
    ("classname", "name"),
    [
        ("tests.test_a", "tests/test_a.py::t[1.5]"),
        ("tests.test_a.TestB.TestC", "tests/test_a.py::TestB::TestC::t[1.5]"),
    ],
)
def test_a_test_of_pytest_has_the_name_that_pytest_takes(read, classname, name):
    body = f'<testcase classname="{classname}" name="t[1.5]"><failure/></testcase>'
    assert read(suite(body, 'name="pytest"')).report.failures[0].name == name


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (
            "max error: 1.2e-09\nCaught signal 11 (Segmentation fault)\n[mpiexec@n1] main: error",
            "Caught signal 11 (Segmentation fault)",
        ),
        ("max error: 1.2e-09", ""),
    ],
)
def test_a_failure_without_text_takes_only_an_error_from_its_output(read, output, message):
    body = f'<testcase name="t"><failure message=""/><system-out>{output}</system-out></testcase>'
    [failure] = read(suite(body)).report.failures
    assert (failure.message, failure.details) == (message, output)
