"""The manual's `jq` lines, on the log of a daemon whose jobs are known."""

import json
import subprocess

import pytest

from tests.support.operating import blocks_of
from tests.support.simulation.world import simulated

pytestmark = pytest.mark.tools


@simulated
async def test_each_question_gets_the_right_answer(world):
    world.config["targets"]["dgx"]["max_jobs"] = 1
    ada, bob = (world.github.start_job(actor=name) for name in ("ada", "bob"))
    train = {"SECONDS": 360, "nodes": 2, "gpus-per-node": 8}
    await world.run({"train": train, "late": {"SECONDS": 1}}, ci_job=ada)
    red = {"SECONDS": 180, "gpus-per-node": 4, "TESTS": "fail", "tests": "*.xml"}
    await world.run({"red": red}, ci_job=bob)
    refused = await world.run({"a": {"target": "nowhere"}}, ci_job=world.github.start_job(actor="bob"))
    await world.until(lambda: world.logged("request.refused"))
    (world.folder / "daemon.log").write_text("".join(json.dumps(line) + "\n" for line in world.events))

    questions = blocks_of("log-events.md", "sh")[-1].split("\n\n")
    hours, waits, errors, wasted, refusals = (
        subprocess.check_output(["bash", "-o", "pipefail", "-c", each], cwd=world.folder, text=True)
        for each in questions
    )

    assert json.loads(hours) == pytest.approx({"ada": 1.6, "bob": 0.2}, rel=0.02)
    longest = json.loads(waits)[0]
    assert longest["job"].startswith("late") and 360 <= longest["queued_seconds"] < 400
    assert errors.split()[0] == "1" and "failed" in errors and errors.count("\n") == 1
    assert float(wasted) == pytest.approx(0.05, rel=0.02)
    assert refusals.startswith(f"{refused.id}\tbob\t") and "nowhere" in refusals
