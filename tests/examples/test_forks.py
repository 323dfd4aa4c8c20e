"""The forks example and its guide, through the real client and daemon, over SSH to the lab's Slurm."""

import pytest
import tomli

from tests.support.forks import approval, open_fork_pull
from tests.support.lab import ROOT, lab_env
from tests.support.operating import blocks_of
from tests.support.slurm import ssh_settings

FOLDER = ROOT / "examples/forks"
RUN_FILE, SCRIPT = "examples/forks/runferry.yml", "examples/forks/test.sub"


def test_the_guide_shows_the_examples_files():
    assert "\n".join(blocks_of("guides/forks.md", "toml")) == (FOLDER / "policy.toml").read_text()
    assert blocks_of("guides/forks.md", "yaml") == [(FOLDER / "approval.yml").read_text()]


@pytest.mark.slurm
async def test_a_fork_is_told_the_comment_and_is_green_after_it(cluster_folder, stack):
    github = stack.github
    quarantine = {"kind": "slurm", "workspace": str(cluster_folder), **ssh_settings()}
    stack.use(dgx={"kind": "local"}, quarantine=quarantine)
    stack.policy.update(tomli.loads((FOLDER / "policy.toml").read_text())["repos"]["acme/jax"])
    stack.commit({path: (ROOT / path).read_text() for path in (RUN_FILE, SCRIPT)})
    changes = {
        SCRIPT: (ROOT / SCRIPT).read_text() + 'echo "$(id -un) has $(cat new.txt)"\n',
        "new.txt": "news",
    }
    pull = open_fork_pull(github, changes)
    ordinary = stack.client("submit", RUN_FILE, job=github.start_job(pull=pull))
    await stack.start()

    assert (await ordinary.ended()).code == 2 and not github.deployments(github.repo)
    comment = f"/runferry test {pull.head_sha}"
    assert comment in ordinary.output and "'runferry: gpu'" in ordinary.output

    approved = await stack.client("submit", RUN_FILE, job=approval(github, pull, comment)).ended()
    assert approved.code == 0, approved.output
    assert f"Testing refs/pull/{pull.number}/merge at {pull.merge_sha}" in approved.stdout
    assert f"{lab_env('slurm')['LAB_USER']} has news" in approved.stdout
    check = stack.check("runferry: gpu")
    assert (check.conclusion, check.head_sha) == ("success", pull.head_sha)

    again = stack.client("submit", RUN_FILE, job=ordinary.ci_job.run.rerun())
    pull.push({"new.txt": "more"})
    moved = stack.client("submit", RUN_FILE, job=github.start_job(pull=pull))
    copied = stack.client("submit", RUN_FILE, job=github.start_job(ref=f"pull-request/{pull.number}"))
    assert (await again.ended()).code == 0 and again.result["request"] == approved.result["request"]
    assert (await moved.ended()).code == 2 and f"/runferry test {pull.head_sha}" in moved.output
    assert (await copied.ended()).code == 0, copied.output
    assert [line["trusted"] for line in stack.events("request.admitted")] == [False, False]
    assert [line["target"] for line in stack.events("job.submitted")] == ["quarantine", "quarantine"]
