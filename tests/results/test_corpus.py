"""Logs of real tools, each with one planted fault. corpus/faults.toml has the faults and their causes."""

import io
import re

import pytest

from runferry.results.failure import find_failure
from tests.results.corpus.record import FAULTS, log_of

HARMLESS = re.compile(
    r"max error|validation error|0 errors"
)  # lines that the programs print when all is well


def cause_in(name):
    return find_failure(io.BytesIO(log_of(name).read_bytes())).error


def is_right(name):
    """The failed command is left out, since it may hold the words that are looked for."""
    error = re.sub(r"Line \d+ failed: .*?(\. Last output: |$)", "", cause_in(name))
    return all(re.search(pattern, error) for pattern in FAULTS[name]["cause"]) and not HARMLESS.search(error)


@pytest.mark.parametrize("name", FAULTS)
def test_the_planted_fault_is_named(name):
    assert is_right(name), cause_in(name)
