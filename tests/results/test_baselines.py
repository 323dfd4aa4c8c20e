"""A baseline that cannot be used is refused before its job runs."""

import json

import pytest

from runferry.cli import check
from runferry.errors import InputError

GATES = [{"tag": "speed", "better": "higher", "tolerance": "5%"}]
JOB = {"run": "train", "metrics": {"files": "m.json", "baseline": "base.json", "gates": GATES}}


@pytest.fixture
def check_with(tmp_path, monkeypatch):
    def check_with(baseline):
        (tmp_path / "run.yml").write_text(json.dumps({"jobs": {"a": JOB}}))
        (tmp_path / "base.json").write_text(baseline)
        monkeypatch.chdir(tmp_path)
        check.command([tmp_path / "run.yml"])

    return check_with


@pytest.mark.parametrize(
    ("baseline", "problem"),
    [
        ('{"speed": 8.0,}', "cannot read the baseline base.json: it is not JSON"),
        ('{"sped": 8}', "base.json has no key 'speed'"),
        ('{"speed": "8"}', "which is not a number"),
        ('{"speed": []}', "has no value after the warm-up"),
    ],
)
def test_check_refuses_a_baseline_that_cannot_be_used(check_with, baseline, problem):
    with pytest.raises(InputError, match=f"^run.yml:1: .*{problem}"):
        check_with(baseline)


@pytest.mark.parametrize("baseline", ['{"speed": 8}', '\ufeff{"speed": 8}\r\n', "{}"])
def test_check_takes_a_good_baseline_and_the_empty_one_that_records_the_first(check_with, baseline, capsys):
    check_with(baseline)
    assert "run.yml is valid" in capsys.readouterr().out
