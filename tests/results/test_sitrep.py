import pytest

from runferry.model.protocol.reply import JobReport
from runferry.results import result_files

PASSING = {"total": 9, "passed": 8, "skipped": 1}


def job(name, conclusion, **fields):
    return JobReport(name=name, slug=name, conclusion=conclusion, **fields)


def test_status_holds_strings_and_stands_alone_without_tests():
    files = result_files.job_files(job("a", "success", state="COMPLETED", exitcode=0))
    assert files == {"status.json": {"state": "COMPLETED", "exitcode": "0", "conclusion": "success"}}


def test_sitrep_and_badge_have_the_fields_of_hand_written_ones():
    files = result_files.job_files(job("te", "failure", tests={"total": 9, "passed": 7, "failed": 2}))
    assert files["badge.json"] == {
        "schemaVersion": 1,
        "label": "te",
        "message": "Passed 7 out of 9.",
        "color": "red",
    }
    assert files["sitrep.json"] == {
        "summary": "All tests: 9. Passed: 7. Failed: 2.",
        "errors": "0",
        "total_tests": "9",
        "passed_tests": "7",
        "failed_tests": "2",
        "skipped_tests": "0",
        "badge_label": "te",
        "badge_color": "red",
        "badge_message": "Passed 7 out of 9.",
        "conclusion": "failure",
    }


@pytest.mark.parametrize(
    ("conclusion", "color"), [("success", "brightgreen"), ("timed_out", "red"), ("cancelled", "lightgrey")]
)
def test_passing_tests_do_not_make_a_badge_green(conclusion, color):
    assert result_files.job_files(job("a", conclusion, tests=PASSING))["badge.json"]["color"] == color


def test_the_combined_sitrep_counts_a_job_without_reports_as_one_test():
    jobs = [job("a", "success", tests=PASSING), job("b", "failure")]
    combined = result_files.request_files("nightly", "failure", jobs)["sitrep.json"]
    assert combined["summary"] == "All tests: 9. Passed: 8. Failed: 1."
    assert combined["jobs"]["a"]["badge_color"] == "brightgreen"
