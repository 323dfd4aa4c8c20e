"""An allocation ends by itself only when it has no steps."""

import time

import pytest

from runferry.targets.slurm import srun
from tests.support.slurm import slurm
from tests.support.waiting import until
from tests.targets.slurm.test_steps import allocate, steps


@pytest.mark.slurm
async def test_a_suspension_does_not_make_it_idle(slurm_here, monkeypatch):
    driver = slurm_here
    monkeypatch.setattr(srun, "IDLE_SECONDS", 2)
    allocation = await allocate(driver, gpus_per_node=2, slurm={"hold": True})
    [busy] = await steps(driver, allocation, "echo up; until [ -e go ]; do sleep 0.1; done")
    slurm("scontrol", "release", allocation.attempt.native_id)
    await driver.until_logged(busy, "up")

    slurm("scontrol", "suspend", allocation.attempt.native_id)
    long_enough = time.time() + 5  # Slurm sends SIGSTOP two seconds after SIGTSTP
    await until(lambda: time.time() > long_enough)
    slurm("scontrol", "resume", allocation.attempt.native_id)
    [later] = await steps(driver, allocation, "true")
    await driver.finish(later)
    (busy.folder / "work/go").touch()
    await driver.finish(busy)

    assert [run.outcome.reason for run in (busy, later) if run.outcome.conclusion != "success"] == []
