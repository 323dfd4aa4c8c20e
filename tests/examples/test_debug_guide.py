"""The files and commands of docs/guides/debug-a-red-check.md, run as they stand."""

import asyncio
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support.lab import ROOT
from tests.support.stack import Process

PAGE = (ROOT / "docs/guides/debug-a-red-check.md").read_text()
RUN_FILE, PROGRAM, FIRST_LINES, BY_HAND, _, _, FIXED = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
async def test_the_check_leads_to_a_kept_workspace_and_to_a_fix(stack, tmp_path):
    red = await stack.run(RUN_FILE, name="ci/train.yml", files={"ci/train.py": PROGRAM})
    assert red.code == 1, red.output
    check = await stack.completed("runferry / train / train")
    assert [check.title, check.summary.splitlines()[2]] == FIRST_LINES.splitlines()
    assert f"\n{BY_HAND}" in check.summary
    cause = check.title.removeprefix("Failed: ")
    assert stack.events("job.finished")[-1]["reason"] == cause
    assert cause in " ".join((await stack.operate("status", red.result["request"], "--json")).stdout.split())
    assert [(each["path"], each["start_line"]) for each in check.annotations] == [("ci/train.py", 4)]

    env = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(tmp_path / "cache"), "TOKEN": "hunter22"}
    # A secret is added, to see that it does not stay.
    (stack.checkout / "ci/train.yml").write_text(RUN_FILE + "    secrets: TOKEN\n")

    def run(name, command):
        arguments = [*shlex.split(command)[1:], "--secret", "TOKEN"]
        return Process(tmp_path / name, arguments, env, stack.checkout).ended()

    by_hand = await run("by-hand", BY_HAND)
    assert by_hand.code == 1, by_hand.output
    fixed = await run("fixed", FIXED)  # a later trial must leave the kept workspaces alone
    assert fixed.code == 0, fixed.output
    kept = dict(re.findall(r"runferry: (\w+): its workspace is kept in (.*)", by_hand.stdout))

    def look():
        assert Path(kept["train"], "settings.txt").read_text() == "batch 63\n"
        assert Path(kept["prepare"], "ci/train.py").read_text() == PROGRAM
        left = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        assert not [path for path in left if b"hunter22" in path.read_bytes() or path.suffix == ".key"]

    await asyncio.to_thread(look)
