"""Makes a job look as if the user had run sbatch in the repository's root.

The job's copy of the repository does not exist until the job has started, yet sbatch must read a script
and Slurm must open an output file before that. So the paths that Slurm is given lead through two links in
the attempt's folder, `repo` and `output`. They point to stand-ins at first, and the job then points them
to the real folders. A script that asks Slurm for its Command, WorkDir or StdOut gets paths that work.
"""

import re
from pathlib import PurePosixPath
from shlex import join
from typing import NamedTuple

from runferry.model.data.plan import JobSpec
from runferry.targets.shell import Piece
from runferry.targets.slurm.sbatch.options import Options


class Paths(NamedTuple):
    """What sbatch is given, and the commands that make it exist."""

    script: str
    options: Options
    commands: list[str]


def with_defaults(spec: JobSpec, options: Options) -> Options:
    """Add the name and the output file that sbatch gives a script which names none."""
    if not spec.script:
        return {"job-name": spec.slug, **options}
    output = "slurm-%A_%a.out" if "array" in options else "slurm-%j.out"
    return {"job-name": PurePosixPath(spec.script.path).name, "output": output, **options}


def paths_for_slurm(folder: str, log: str, spec: JobSpec, options: Options) -> Paths:
    wrapper = f"{folder}/job/batch.sh"
    if not spec.script or not _is_inside(spec.script.path):
        return Paths(wrapper, {"chdir": folder, "output": log}, [])
    repo, stand_in = PurePosixPath(folder, "repo"), PurePosixPath(folder, "job/stand-in")
    chdir = str(options.get("chdir", "."))
    inside = chdir if _is_inside(chdir) else "."
    work_dir = chdir if chdir.startswith("/") and "|" not in chdir else str(repo / inside)
    own_folder, slash, name = str(options["output"]).rpartition("/")
    # Slurm would fill in %x with the name that the job has in the queue.
    job_name = str(options["job-name"]).replace("%", "%%")
    name = re.sub(r"%\d*(.)", lambda match: job_name if match[1] == "x" else match[0], name)
    differs_by_task = "array" in options and "%" in own_folder
    if differs_by_task or own_folder == "/dev" or name == "none" or set(name) & set("/\\"):
        output = log  # it has a copy of all that the script prints
    else:
        output = f"{work_dir}/{name}" if not slash and inside == chdir else f"{folder}/output/{name}"
    script = stand_in / spec.script.path
    commands = [
        ["mkdir", "-p", str(script.parent), str(stand_in / inside)],
        ["cp", wrapper, str(script)],
        ["ln", "-s", str(stand_in), str(repo)],
        ["ln", "-s", str(stand_in), f"{folder}/output"],
    ]
    given: Options = {"chdir": work_dir, "output": output, "error": log}
    return Paths(str(repo / spec.script.path), given, list(map(join, commands)))


def _is_inside(path: str) -> bool:
    """Whether it stays in the repository, and Slurm would neither change it nor print it ambiguously."""
    is_plain = path.isprintable() and not set(path) & set("|%\\")
    return is_plain and not path.startswith("/") and ".." not in path.split("/")


def piece(spec: JobSpec, options: Options) -> Piece:
    values = {f"{name}_pattern": options.get(name) for name in ("input", "output", "error")}
    values |= {name.replace("-", "_"): options.get(name) for name in ("job-name", "chdir", "open-mode")}
    return Piece(["slurm/sbatch/as_submitted.sh"], {**values, "is_script": bool(spec.script)})
