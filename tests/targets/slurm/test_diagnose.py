"""Each thing that `doctor` checks on a Slurm target, broken in turn. SSH's are with the hosts' tests."""

from shlex import quote

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("patient_with_slurm")]


async def problems(driver):
    found = await driver.target.diagnose()
    assert all(each.fix for each in found if each.status != "ok")
    return {each.subject: each.status for each in found if each.status != "ok"}


async def test_a_healthy_cluster_passes(slurm_over_ssh):
    found = await slurm_over_ssh.target.diagnose()
    subjects = ["host key", "SSH", "workspace", "Slurm", "accounting", "compute node", "container runtime"]
    assert [(each.subject, each.status) for each in found] == [(subject, "ok") for subject in subjects]
    assert await slurm_over_ssh.target.leftovers() == []


@pytest.mark.parametrize(
    ("changes", "subject"),
    [
        ({"workspace": "/proc/workspace"}, "workspace"),
        ({"defaults": {"partition": "nope"}}, "defaults"),
        ({"defaults": {"wait": True}}, "defaults"),
        ({"setup": ("no-such-module load",)}, "setup"),
        ({"container_runtime": "apptainer"}, "container runtime"),
    ],
)
async def test_a_wrong_setting_is_named(slurm_over_ssh, changes, subject):
    await slurm_over_ssh.restart(**changes)
    assert await problems(slurm_over_ssh) == {subject: "failure"}


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("sbatch", "exit 127", {"Slurm": "failure"}),
        ("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1", {"Slurm": "failure"}),
        ("sacct", "echo 'Problem talking to the database' >&2; exit 1", {"accounting": "failure"}),
        ("srun", "echo 'Requested nodes are busy' >&2; exit 1", {"compute node": "warning"}),
    ],
)
async def test_a_part_of_slurm_that_does_not_answer_is_named(slurm_here, shims, command, text, expected):
    shims.put(command, text)
    assert await problems(slurm_here) == expected


async def test_a_workspace_that_only_the_login_node_has_is_named(slurm_here, shims):
    hide = f"mount -t tmpfs none '{slurm_here.config.workspace}'; exec \"$@\""
    shims.put("srun", f'exec "$REAL" "${{@:1:$#-4}}" unshare --mount sh -c {quote(hide)} - "${{@: -4}}"')
    assert await problems(slurm_here) == {"compute node": "failure"}
