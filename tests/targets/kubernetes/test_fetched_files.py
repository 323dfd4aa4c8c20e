"""What the daemon is told of the files that a pod did not hand over."""

import pytest

from runferry.targets.interface import Omission
from runferry.targets.kubernetes.files.fetched import FetchedFiles
from runferry.trust.masking import Masker


async def no_files(name, content):
    pytest.fail(f"{name} was not fetched")


async def test_each_omission_is_told_once_and_only_where_the_globs_lead(tmp_path):
    fetched = FetchedFiles(tmp_path)
    for node in (0, 1):
        fetched.begin(node)
        fetched.finish(node, "uid", {}, {"out/link": "a link", "elsewhere/link": "a link"}, Masker([]))

    assert await fetched.collect(3, ["out/**/*.xml"], no_files) == [
        Omission("The files of node 2 are missing: its pod ended before they were fetched"),
        Omission("a link", "out/link"),
    ]
