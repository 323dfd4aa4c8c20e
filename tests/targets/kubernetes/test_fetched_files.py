"""What the daemon is told of the files that a pod did not hand over."""

import gzip
import io
import threading
from pathlib import Path

import pytest

from runferry.targets.interface import Omission
from runferry.targets.kubernetes.files import fetched as module
from runferry.targets.kubernetes.files.fetched import (
    NO_ROOM,
    PAST_THE_LIMIT,
    FetchedFiles,
    Receipt,
    choose_files,
    receive,
)
from runferry.targets.kubernetes.files.workspaces import PackedWorkspace
from runferry.trust.masking import Masker
from tests.support.kubernetes import spec_of
from tests.support.slurm import pack


async def no_files(name, content, _facts):
    pytest.fail(f"{name} was not fetched")


async def test_each_omission_is_told_once_and_only_where_the_globs_lead(tmp_path):
    fetched = FetchedFiles(tmp_path)
    for node in (0, 1):
        fetched.begin(node)
        fetched.finish(
            node, Receipt("uid", passed_over={"out/link": "a link", "elsewhere/link": "a link"}), Masker([])
        )

    assert await fetched.collect(3, ["out/**/*.xml"], no_files) == [
        Omission("The files of node 2 are missing: its pod ended before they were fetched"),
        Omission("a link", "out/link"),
    ]


def listing_of(**sizes):
    return "".join(f"81a4 {size} 1 ./{name}\n" for name, size in sizes.items()).encode()


@pytest.mark.parametrize(("most_files", "room", "why"), [(2, 1000, PAST_THE_LIMIT), (9, 45, NO_ROOM)])
async def test_files_within_a_limit_are_kept_reports_first_with_one_note(
    tmp_path, monkeypatch, most_files, room, why
):
    monkeypatch.setattr(module, "MAX_FILES", most_files)
    spec = spec_of(run="true", tests="report", artifacts=["*", "!report", "!d"])
    chosen, passed_over = choose_files([listing_of(a=10, b=10, c=10, d=10, report=10)], spec, room)
    assert chosen == ["report", "a"]
    fetched = FetchedFiles(tmp_path)
    fetched.finish(0, Receipt("uid", passed_over=passed_over), Masker([]))
    assert await fetched.collect(1, ["report"], no_files) == []
    assert await fetched.collect(1, ["*"], no_files) == [
        Omission(f"2 of node 0's files were left out: {why}")
    ]


async def test_a_listing_that_was_cut_concerns_only_the_globs_that_lead_there(tmp_path):
    fetched = FetchedFiles(tmp_path)
    fetched.finish(0, Receipt("uid", whole_roots=["./reports"]), Masker([]))
    assert await fetched.collect(1, ["reports/*.xml"], no_files) == []
    [omission] = await fetched.collect(1, ["out"], no_files)
    assert "too many files to list" in omission.why


async def test_a_file_that_would_fill_the_disk_is_taken_back(tmp_path):
    files = {"a": "a", "big": "x" * (3 << 20), "c": "c"}
    archive, receipt = gzip.decompress(pack(tmp_path / "in.tar.gz", files).read_bytes()), Receipt("uid")
    await receive(tmp_path / "files", receipt, Masker([]), lambda: 3 << 20, lambda write: write(archive))
    assert ((tmp_path / "files").read_bytes(), list(receipt.passed_over.values())) == (b"ac", [NO_ROOM])


async def test_what_the_release_stored_and_what_its_pods_list_are_still_read(tmp_path):
    listing = listing_of(committed=1, written=2) + b"\n" + listing_of(committed=1)
    assert choose_files([listing], spec_of(run="true", artifacts="*"), 1000) == (["written"], {})
    (tmp_path / "0.files").write_bytes(b"..text")
    (tmp_path / "0.json").write_text('{"pod": "uid", "files": {"a": [2, 4]}, "passed_over": {}}')
    found = {}

    async def sink(name, content, _facts):
        found[name] = b"".join([chunk async for chunk in content])

    assert (await FetchedFiles(tmp_path).collect(1, ["*"], sink), found) == ([], {"a": b"text"})


async def test_a_packed_workspace_is_written_and_closed_off_the_event_loop(tmp_path, monkeypatch):
    """On NFS, closing a file waits until all of it is on the server."""
    threads = set()

    class File(io.FileIO):
        def write(self, data):
            threads.add(threading.current_thread())
            return super().write(data)

        def close(self):
            if not self.closed:
                threads.add(threading.current_thread())
            super().close()

    packed = PackedWorkspace(tmp_path, "rf-0123abcd-a-1")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: File(path, mode))
        await packed.receive(Masker(["secret"]), lambda: 1 << 40, lambda write: write(b"ends in sec"))
    assert packed.archive.read_bytes() == b"ends in sec"
    assert threads and threading.current_thread() not in threads
