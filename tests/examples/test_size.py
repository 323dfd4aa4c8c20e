import pytest

from tests.support.lab import ROOT


@pytest.mark.parametrize(
    "name", ["axlearn", "gate", "maxtext", "mpi", "multinode", "pax", "transformer-engine"]
)
def test_a_run_file_and_its_workflow_take_at_most_40_readable_lines(name):
    files = (ROOT / "examples" / name / file for file in ("runferry.yml", "workflow.yml"))
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 120
