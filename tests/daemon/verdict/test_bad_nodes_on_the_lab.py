"""Health checks and avoided nodes through the real client and daemon, on real targets."""

import socket

import aiohttp
import pytest

from tests.support.kubernetes import IMAGE
from tests.support.stack import stop
from tests.support.waiting import until

SECRET = {"TOKEN": "hunter2-hunter2"}


def use_slurm(stack, folder, *health_check):
    dgx = {"kind": "slurm", "workspace": str(folder / "ci"), "poll_seconds": 2}
    stack.use(dgx=dgx | {"health_check": list(health_check)})


def verdicts(client):
    return {name: (job["conclusion"], job["cause"], job["attempts"]) for name, job in client.jobs.items()}


@pytest.mark.slurm
async def test_forty_jobs_pass_beside_one_bad_node(stack, cluster_folder, operate):
    """The bad node is the first that Slurm chooses, so that it is surely met."""
    use_slurm(
        stack,
        cluster_folder,
        f"ln -s $SLURMD_NODENAME {cluster_folder}/bad 2>/dev/null || true",
        f"[ $SLURMD_NODENAME != $(readlink {cluster_folder}/bad) ] || {{ echo 3 ECC errors; false; }}",
    )
    stack.config["monitoring"] = {"port": 0}
    client = await stack.run(f"""
        jobs:
          a:
            matrix: {{n: {list(range(40))}}}
            checkout: false
            run: echo $SLURMD_NODENAME >>{cluster_folder}/runs
    """)
    assert client.code == 0, client.output
    bad, runs = str((cluster_folder / "bad").readlink()), (cluster_folder / "runs").read_text().split()
    assert len(runs) == 40 and bad not in runs
    assert {job["conclusion"] for job in client.jobs.values()} == {"success"}
    assert f"The health check failed on {bad}: 3 ECC errors" in client.output
    assert {event["node"] for event in stack.events("node.unhealthy")} == {bad}

    [node] = (await operate("status", "--json")).json["nodes"]
    assert (node["name"], node["avoided"]["evidence"]) == (bad, "3 ECC errors (line 2 exited with code 1)")
    assert node["failures"] == sum(job["attempts"] - 1 for job in client.jobs.values())
    assert "3 ECC errors" in (await operate("status")).output
    port = (await stack.daemon.event("monitoring.started"))["port"]
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        assert f'runferry_node_avoided{{node="{bad}",target="dgx"}} 1.0' in await response.text()

    assert (await operate("avoid", bad, "--undo")).code == 0
    assert (await operate("status", "--json")).json["nodes"] == []


@pytest.mark.slurm
async def test_what_is_and_is_not_the_machine_on_slurm(stack, cluster_folder, operate):
    """A file named after a job makes the check fail for that job, on the nodes that the file lists."""
    use_slurm(
        stack,
        cluster_folder,
        '[ -z "$TOKEN$OWN" ]',
        f"for file in {cluster_folder}/*.bad; do case $SLURM_JOB_NAME in *-$(basename $file .bad)-*)"
        " ! grep -x $SLURMD_NODENAME $file || exit 1;; esac; done",
    )
    (cluster_folder / "everywhere.bad").write_text("n1\nn2\nn3\nn4\n")
    (cluster_folder / "wide.bad").write_text("n3\n")
    await stack.start()
    assert "has no node n5, typo, so nothing" in (await operate("avoid", "n[3-5]", "typo")).output
    assert (await operate("avoid", "n[3-4]")).code == 0
    assert [each["name"] for each in (await operate("status", "--json")).json["nodes"]] == ["n3", "n4"]
    assert (await operate("avoid", "n3", "--undo")).code == 0
    client = await stack.run(
        f"""
        defaults: {{checkout: false, secrets: [TOKEN], env: {{OWN: x}}}}
        jobs:
          everywhere: {{run: "true"}}
          wide: {{nodes: 4, tasks-per-node: 2, retries: 1, run: "true"}}
          breaks:
            run: |
              [ -e {cluster_folder}/breaks.bad ] || {{ echo $SLURMD_NODENAME >{cluster_folder}/breaks.bad; false; }}
          bug:
            run: |
              echo "runferry: the health check failed on $SLURMD_NODENAME: ECC"
              echo "$SLURMD_NODENAME ECC" | tee ../job/unhealthy.0.txt >../job/unhealthy.7.txt
              exit 99
          picky: {{slurm: {{exclude: "n[1-2]"}}, run: 'test $SLURMD_NODENAME = n3'}}
          pinned: {{slurm: {{nodelist: n4}}, run: "true"}}
        """,
        *("--secret", "TOKEN"),
        env=SECRET,
    )
    assert verdicts(client) == {
        "everywhere": ("failure", "cluster", 3),
        "wide": ("failure", "cluster", 2),
        "breaks": ("success", None, 2),
        "bug": ("failure", "job", 1),
        "picky": ("success", None, 1),
        "pinned": ("success", None, 1),
    }, client.output
    jobs = client.jobs
    assert "The health check failed in all 3 attempts, on n1, n2, n3." in jobs["everywhere"]["reason"]
    assert "in all 2 attempts, on n3." in jobs["wide"]["reason"]
    assert jobs["wide"]["nodes"] == ["n1", "n2", "n3", "n4"]
    assert "no place for the job without n4" in client.log("pinned")
    [node] = jobs["bug"]["nodes"]
    assert f"failed on {node}: ECC" in client.log("bug")
    assert node in (await stack.completed("runferry / ci / bug")).summary
    assert (await operate("status", "bug", "--json")).json["job"]["node_names"] == [node]


@pytest.mark.slurm
async def test_steps_of_an_allocation_name_their_nodes_and_leave_a_bad_one(stack, cluster_folder):
    """`breaks` makes its node fail the check, but only for its own allocation.

    The second task of `bug` is held at its very start, so the first one's failure has it killed there.
    """
    (cluster_folder / "late.sh").write_text("[[ $0:$SLURM_NODEID != */task.sh:1 ]] || sleep 600\n")
    use_slurm(stack, cluster_folder, f"! grep -sx $SLURM_JOB_ID-$SLURMD_NODENAME {cluster_folder}/bad")
    stack.config["targets"]["dgx"]["setup"] = [f"export BASH_ENV={cluster_folder}/late.sh"]
    client = await stack.run(f"""
        allocations: {{pair: {{nodes: 2}}, fragile: {{nodes: 2}}, single: {{}}}}
        defaults: {{checkout: false, allocation: pair}}
        jobs:
          bug: {{nodes: 2, run: exit 3}}
          small: {{allocation: single, run: exit 3}}
          blip:
            retry-on: {{exit-codes: [75]}}
            run: |
              echo $SLURM_JOB_ID $SLURMD_NODENAME >>{cluster_folder}/blip
              [ $(wc -l <{cluster_folder}/blip) = 2 ] || exit 75
          breaks:
            allocation: fragile
            run: |
              echo $SLURM_JOB_ID $SLURMD_NODENAME >>{cluster_folder}/breaks
              [ -e {cluster_folder}/bad ] && exit
              echo $SLURM_JOB_ID-$SLURMD_NODENAME >{cluster_folder}/bad; false
    """)
    assert verdicts(client) == {
        "bug": ("failure", "job", 1),
        "small": ("failure", "job", 1),
        "blip": ("success", None, 2),
        "breaks": ("success", None, 2),
    }, client.output
    assert [len(client.jobs[name]["nodes"]) for name in ("bug", "small")] == [2, 1]
    job, node, next_job, next_node = (cluster_folder / "blip").read_text().split()
    assert job == next_job and node != next_node
    job, node, next_job, next_node = (cluster_folder / "breaks").read_text().split()
    assert job != next_job and node != next_node
    assert [event["node"] for event in stack.events("node.unhealthy")] == [node]
    assert "could not be run" not in client.output


@pytest.mark.kubernetes
async def test_what_is_and_is_not_the_machine_on_kubernetes(k8s, stack):
    """The lab has one node. A pod's host name tells the check which job and attempt it belongs to."""
    check = [
        '[ -z "$TOKEN$OWN" ]',
        "case $(hostname) in *-everywhere-* | *-once-*-1-0) echo 'ECC $(x)'; false;; esac",
        "case $(hostname) in *-breaks-*-1-0) [ ! -e /runferry/state/broken ];; esac",
    ]
    stack.use(eks=k8s.settings(health_check=check, helper_image=IMAGE))
    client = await stack.run(
        """
        defaults: {checkout: false, secrets: [TOKEN], env: {OWN: x}, retries: 1}
        jobs:
          everywhere: {run: "true"}
          once: {checkout: true, gpus-per-node: 1, artifacts: out, run: "touch out"}
          breaks:
            run: case $(hostname) in *-1-0) touch /runferry/state/broken; exit 1;; esac
          bug:
            run: echo ECC >/dev/termination-log; exit 99
        """,
        *("--secret", "TOKEN"),
        env=SECRET,
    )
    await until(lambda: k8s.has_no("Job"))
    await stop(stack.daemon)  # which gives up its Lease
    assert verdicts(client) == {
        "everywhere": ("failure", "cluster", 2),
        "once": ("success", None, 2),
        "breaks": ("success", None, 2),
        "bug": ("failure", "job", 1),
    }, client.output
    assert "in all 2 attempts, on lab." in client.jobs["everywhere"]["reason"]
    assert "failed on lab: ECC $(x) (line 2 exited with code 1)" in client.jobs["once"]["reason"]
    assert "line 3 exited" in client.jobs["breaks"]["reason"]
    assert client.jobs["bug"]["nodes"] == ["lab"]


@pytest.mark.slow
async def test_a_check_that_hangs_has_failed(stack):
    """The limit leaves a loaded machine time to print the first line."""
    stack.use(here={"kind": "local", "health_check": ["echo asking", "sleep 600"], "health_check_seconds": 5})
    client = await stack.run("jobs: {a: {run: echo it ran, retries: 0}}")
    assert verdicts(client) == {"a": ("failure", "cluster", 1)}
    assert f"failed on {socket.gethostname()}: asking (no result within 5 s)" in client.jobs["a"]["reason"]
    assert "it ran" not in client.log("a")
