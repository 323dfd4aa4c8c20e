"""Real pytest runs as input: its text, JUnit XML and reportlog must all tell the same story."""

import os
import random
import subprocess
import sys

import pytest

from runferry.model.data import plan
from runferry.results.reports.places import RepositoryFiles
from runferry.results.reports.reading import ReportFile, read_reports

SUITE = """
import pytest, time

@pytest.fixture
def broken():
    raise RuntimeError("no GPU")

@pytest.fixture
def untidy():
    yield
    raise RuntimeError("teardown")

tries = []

def test_passes():
    print("ERROR xla::Client retrying")
    time.sleep(0.02)

class TestGroup:
    @pytest.mark.parametrize("text", ["a - b [c] PASSED", "é::x"])
    def test_fails(self, text):
        assert [text] == [2], "@octocat <b>"

def test_setup(broken): pass
def test_teardown(untidy): pass
@pytest.mark.skip(reason="later")
def test_skipped(): pass
@pytest.mark.xfail
def test_known(): assert False
@pytest.mark.xfail
def test_mended(): pass

@pytest.mark.flaky(reruns=1)
def test_flaky():
    tries.append(1)
    assert len(tries) > 1

@pytest.mark.flaky(reruns=1)
def test_hopeless(): assert False
"""
COUNTS = {"total": 10, "passed": 3, "failed": 3, "errors": 2, "skipped": 2}
STYLES = {
    "dots": "",
    "quiet": "-q -rN --tb=short",
    "verbose": "-v -rA --color=yes --durations=3",
    "uncaptured": "-v -s",
    "xdist": "-v -n2 -p xdist.plugin --color=yes",
}


def run_pytest(folder, source, options):
    (folder / "tests").mkdir()
    (folder / "tests/test_a.py").write_text(source)
    plugins = "-p pytest_rerunfailures -p pytest_reportlog.plugin --junitxml=junit --report-log=reportlog"
    command = [sys.executable, "-m", "pytest", *plugins.split(), *options.split()]
    environment = {"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with (folder / "text").open("wb") as text:
        subprocess.run(command, cwd=folder, env=environment, stdout=text, stderr=text, check=False)
    return folder


def read(path):
    return read_reports(
        [ReportFile(path.name, path)], plan.TestsSpec(), lambda: RepositoryFiles(["tests/test_a.py"])
    )


def read_lines(folder, lines):
    (folder / "altered").write_bytes(b"".join(lines))
    return read(folder / "altered")


@pytest.fixture(scope="module", params=STYLES)
def run(request, tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp(request.param), SUITE, STYLES[request.param])


@pytest.mark.parametrize("kind", ["text", "junit", "reportlog"])
def test_each_test_counts_once_and_each_failure_has_its_message_and_line(run, kind):
    reading = read(run / kind)
    report = reading.report
    assert (report.counts.model_dump(), reading.unreadable) == (COUNTS, ())
    assert len(report.failures) == 5
    [failure] = [case for case in report.failures if case.name.endswith("test_fails[a - b [c] PASSED]")]
    assert failure.message.startswith("AssertionError: @octocat <b>")
    assert (failure.file, failure.line) == ("tests/test_a.py", 22)
    if kind != "text" or not run.name.startswith(("dots", "quiet", "uncaptured")):
        assert [case.name[-10:] for case in report.flaky] == ["test_flaky"]
    if kind != "text" or run.name.startswith("verbose"):
        assert any(case.name.endswith("test_passes") for case in report.slowest)


@pytest.mark.parametrize(
    "prefix", ["", "{}: ", "[pod-{}/main] ", "[1,{}]<stdout>:", "2026-12-25T10:00:0{}Z "]
)
def test_ranks_that_share_a_log_add_up_however_their_lines_mix(run, prefix):
    lines = (run / "text").read_bytes().splitlines(keepends=True)
    for seed in range(3):
        ranks = [iter(lines) for _ in range(3)]
        turns = random.Random(seed).sample([0, 1, 2] * len(lines), 3 * len(lines))
        reading = read_lines(run, (prefix.format(rank).encode() + next(ranks[rank]) for rank in turns))
        assert reading.report.counts.model_dump() == {key: 3 * count for key, count in COUNTS.items()}, seed
        assert reading.unreadable == ()


@pytest.mark.parametrize("kind", ["text", "junit", "reportlog"])
def test_a_report_cut_anywhere_never_passes(run, kind):
    data = (run / kind).read_bytes()
    for end in random.Random(1).sample(range(len(data)), 15):
        assert read_lines(run, [data[:end]]).problem, end


def test_lines_picked_out_with_grep_are_counted_by_name(tmp_path):
    lines = [
        b"[gw0] PASSED opt/te/test_a.py::test_a[1]\n",
        b"[gw1] [ 50%] FAILED opt/te/test_a.py::test_b \r\n",
        b"opt/te/test_a.py::test_c PASSED   [100%]\n",
        b"FAILED opt/te/test_a.py::test_b - assert [1] == [2]",
    ]
    reading = read_lines(tmp_path, lines)
    assert reading.problem == "1 of 3 tests failed: opt/te/test_a.py::test_b"
    assert reading.report.failures[0].message == "assert [1] == [2]"


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import os\ndef test_a(): pass\ndef test_b(): os._exit(0)", "cut short"),
        ("def test_a(): pass\ndef test_b(): raise KeyboardInterrupt", "interrupted"),
        ("import nonesuch", "1 of 1 test failed: tests/test_a.py"),
    ],
    ids=["killed", "interrupted", "not collected"],
)
def test_a_session_that_did_not_run_to_its_end_fails(tmp_path, source, problem):
    run_pytest(tmp_path, source, "-v")
    assert problem in read(tmp_path / "text").problem
    assert problem in read(tmp_path / "reportlog").problem
    assert read(tmp_path / "junit").problem


def test_a_failed_subtest_fails_the_job(tmp_path):
    source = (
        "import unittest\nclass T(unittest.TestCase):\n def test_a(self):\n  with self.subTest(): assert 0"
    )
    run_pytest(tmp_path, source, "-v")
    for kind in ("text", "junit", "reportlog"):
        assert read(tmp_path / kind).report.counts.failed == 1, kind
