"""Runs shellcheck on the product's shell files, and on the scripts that jobs get. `make lint` calls it."""

import subprocess
import sys
import tempfile
from pathlib import Path

from runferry.model.config.sections import LocalConfig, SlurmConfig
from runferry.model.data.plan import Allocation, AllocationBody, JobSpec, RunBody, ScriptBody
from runferry.targets.batch.scripts import make_bundle
from runferry.targets.interface import Launch
from runferry.targets.local import scheduler as local
from runferry.targets.slurm.login_node import jobs as login_node
from runferry.targets.slurm.sbatch import submission as slurm
from runferry.targets.slurm.sbatch.components import components_of
from runferry.targets.workspace.layout import Layout

ROOT = Path(__file__).parents[2]
LAYOUT, RUN = Layout("/work", "0123abcd"), RunBody(text="true")
PYXIS = SlurmConfig(kind="slurm", workspace="/work", health_check=("true",))
APPTAINER = PYXIS.model_copy(update={"container_runtime": "apptainer"})
# Between them these use every piece.
JOBS = {
    "step": (PYXIS, {"body": RUN, "image": "a", "allocation": Allocation(name="a")}),
    "script": (APPTAINER, {"body": ScriptBody(path="a", text="#!/bin/sh"), "image": "a"}),
    "allocation": (PYXIS, {"body": AllocationBody()}),
    "login-node": (PYXIS, {"body": RUN, "login_node": True}),
    "local": (LocalConfig(kind="local"), {"body": RUN}),
}


def rendered(config, keys):
    """Each script with the generated file that it reads put in its place."""
    spec = JobSpec(id="a", key="a", name="a", slug="a", where="ci.yml:1", **keys)
    launch = Launch("request", spec, "rf-0123abcd-a-1")
    if config.kind == "local":
        submission = local.make_submission(LAYOUT, launch)
    elif spec.login_node:
        submission = login_node.make_submission(config, LAYOUT, launch)
    else:
        submission = slurm.make_submission(config, LAYOUT, launch, components_of({}, spec))
    files = make_bundle(config, LAYOUT, submission).files
    return {
        "batch.sh": files["batch.sh"].replace('. "$rf_dir/job/values.sh"', files["values.sh"] + ":"),
        "task.sh": files["task.sh"].replace('. "$rf_job/variables.sh"', files["variables.sh"] + ":"),
    }


def main():
    shellcheck = [
        Path(sys.executable).with_name("shellcheck"),
        f"--rcfile={ROOT}/.shellcheckrc",
        "--format=gcc",
    ]
    files = [*ROOT.glob("agent/**/*.sh"), *ROOT.glob("action/*.sh")]
    posix = [path for path in files if path.read_text().startswith(("#!/bin/sh", "# shellcheck shell=sh"))]
    with tempfile.TemporaryDirectory() as folder:
        for job, (config, keys) in JOBS.items():
            for name, text in rendered(config, keys).items():
                Path(folder, f"{job}-{name}").write_text(text)
        runs = [
            ["--exclude=SC2154", *posix],
            ["--exclude=SC2154", "--shell=bash", *(path for path in files if path not in posix)],
            ["--severity=warning", "--extended-analysis=false", *Path(folder).iterdir()],
        ]
        return max(subprocess.run([*shellcheck, *arguments], check=False).returncode for arguments in runs)


if __name__ == "__main__":
    sys.exit(main())
