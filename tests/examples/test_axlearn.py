"""The single-node training example, through the real client and daemon, over SSH to the lab's Slurm."""

import json
import signal

import pytest

from tests.support.lab import ROOT
from tests.support.slurm import slurm, ssh_settings
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

SCRIPT = "examples/axlearn/test-fuji-1B.sh"
# The lab's pyxis mounts nothing, so the script writes to the folder that it was told to mount at /output.
MOUNTED = (
    """"$(tr , '\\n' <<<"$FAKE_PYXIS_container_mounts" | sed -n 's|:/output$||p' | grep . || echo none)\""""
)


@pytest.fixture
async def submit(cluster_folder, stack):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), **ssh_settings()})
    await stack.start()

    def submit(*flags, then=""):
        run_file = (ROOT / "examples/axlearn/runferry.yml").read_text()
        script = (ROOT / SCRIPT).read_text().replace(">/output/", f">{MOUNTED}/")
        return stack.submit(run_file, *flags, files={SCRIPT: script + then})

    return submit


def status_of(client):
    return json.loads((client.out / "fuji-1B/status.json").read_text())


async def test_it_trains_in_the_image_on_a_whole_node_and_reports_slurms_state(submit, stack, cluster_folder):
    client = await submit("--var", "IMAGE=ghcr.io/acme/jax:x", then="env | grep FAKE_PYXIS\n").ended()
    assert client.code == 0, client.output
    assert status_of(client) == {"state": "COMPLETED", "exitcode": "0", "conclusion": "success"}
    for line in ("Training on 8 GPUs of 1 node", "step 3: loss 4.0", "FAKE_PYXIS_container_entrypoint=1"):
        assert line in client.stdout
    job = slurm("scontrol", "show", "job", client.jobs["fuji-1B"]["native_id"]).split()
    assert {"TimeLimit=00:30:00", "OverSubscribe=NO", "NumNodes=1", "NumCPUs=128"} <= set(job)
    [attempt] = cluster_folder.glob("*/attempts/*")
    assert "rf_image_name='ghcr.io#acme/jax:x'" in (attempt / "job/values.sh").read_text()
    assert (attempt / "work/output/checkpoint.txt").read_text() == "step 3\n"
    assert not list(client.out.rglob("checkpoint.txt"))
    assert stack.check("runferry: axlearn").conclusion == "success"


async def test_a_failure_is_red_with_its_exit_code(submit, stack):
    client = await submit(then="exit 3\n").ended()
    assert client.code == 1, client.output
    assert status_of(client) == {"state": "FAILED", "exitcode": "3", "conclusion": "failure"}
    assert stack.check("runferry: axlearn").conclusion == "failure"


async def test_cancelling_the_ci_job_cancels_the_slurm_job(submit, stack):
    client = submit(then="sleep 600\n")
    await stack.shown("runferry / axlearn / fuji-1B", "step 3")
    job = (await stack.daemon.event("job.submitted"))["native_id"]
    client.signal(signal.SIGINT)
    await until(lambda: slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == "CANCELLED")
    assert (await client.ended()).code == 130
    assert (await stack.completed("runferry: axlearn")).conclusion == "cancelled"
