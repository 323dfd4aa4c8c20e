"""A log that holds several pytest sessions, and other output between them."""

import pytest

from runferry.model.data import plan
from runferry.results.reports.reading import ReportFile, read_reports

START = "=========== test session starts ===========\n"
QUIET = f"{'...':72} [100%]\n3 passed in 0.12s\n"
PLAIN = f"{START}{'a.py ...':72} [100%]\n=========== 3 passed in 0.12s ===========\n"
VERBOSE = f"{START}a.py::test_a {{}}\n=========== 1 passed in 0.12s ===========\n"


@pytest.fixture
def read(tmp_path):
    def read(*texts):
        files = [ReportFile(f"{n}.log", tmp_path / f"{n}.log", optional=True) for n in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.path.write_text(text)
        return read_reports(files, plan.TestsSpec())

    return read


UNFINISHED = {
    "after its banner": f"{START}a.py ..\n",
    "after a line of dots": f"{'.' * 72} [ 40%]\n....\n",
    "after a failure": "[rank 1] ..F.\n",
    "by a crash": "..Fatal Python error: Segmentation fault\n",
    "by the kernel": "\x1b[32m.\x1b[0m\x1b[32m.\x1b[0mrun.sh: line 3:  4711 Killed    pytest -q\n",
    "no such file": "ERROR: file or directory not found: tests/gpu\n\nno tests ran in 0.00s\n",
    "no such test": "ERROR: not found: /work/a.py::test_b\n",
    "no such option": "ERROR: usage: pytest [options] [file_or_dir] [file_or_dir] [...]\n",
    "broken conftest": "ImportError while loading conftest '/work/conftest.py'.\n",
}


@pytest.mark.parametrize("finished", [QUIET, PLAIN], ids=["quiet", "plain"])
@pytest.mark.parametrize("unfinished", UNFINISHED.values(), ids=UNFINISHED)
def test_a_finished_session_does_not_hide_an_unfinished_one(read, unfinished, finished):
    assert read(finished + unfinished).problem
    assert read(unfinished + finished).problem
    assert read(finished, unfinished).problem


@pytest.mark.parametrize("finished", [QUIET, PLAIN], ids=["quiet", "plain"])
def test_nor_does_one_that_goes_on_in_the_killed_one_s_line(read, finished):
    assert "did not finish" in read(f"..{finished}").problem


@pytest.mark.parametrize(
    "other",
    [
        "Download attempt 1 failed in 0.52s\n",
        "Health check 2 passed in 1.00s\n",
        f"Loading {'.' * 60} [ 50%]\n",
        ".\n..\n...\nWaiting ...Killed\n",
        f"{START}=========== 1 warning in 0.01s ===========\n",
    ],
)
def test_other_output_changes_nothing(read, other):
    reading = read(other + QUIET + other)
    assert (reading.problem, reading.report.counts.total) == (None, 3)


@pytest.mark.parametrize(
    "rest", ["ERROR 12-25 10:00:00 [registry.py:7] No GPU\nPASSED", "PASSED     3.225ms"]
)
def test_what_a_test_prints_is_not_its_verdict(read, rest):
    reading = read(VERBOSE.format(rest))
    assert (reading.problem, reading.report.counts.total) == (None, 1)


def test_the_end_of_a_session_is_enough(read):
    assert read(PLAIN.removeprefix(START).removeprefix("a.py ")).problem is None


def test_failed_subtests_on_the_last_line_count(read):
    assert read("3 passed, 1 subtests failed in 0.12s\n").report.counts.failed == 1
