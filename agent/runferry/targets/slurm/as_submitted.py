"""Makes a job look as if the user had run sbatch in the repository's root.

The job's copy of the repository does not exist until the job has started, yet sbatch must read a script
and Slurm must open an output file before that. So the paths that Slurm is given lead through two links in
the attempt's folder, `repo` and `output`. They point to stand-ins at first, and the job then points them
to the real folders. A script that asks Slurm for its Command, WorkDir or StdOut gets paths that work.
"""

import re
from pathlib import Path, PurePosixPath
from shlex import join, quote
from typing import NamedTuple

from runferry.model.data.plan import JobSpec
from runferry.targets.slurm.options import Options
from runferry.targets.workspace.script import exports

_REDIRECT = Path(__file__).with_name("redirect.sh").read_text()
_REDIRECTIONS = {"input": '<"$rf_input"', "output": '>>"$rf_stdout" 2>&1', "error": '2>>"$rf_error"'}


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


def before_task(spec: JobSpec, options: Options) -> list[str]:
    """Shell text that carries out the options for the job's name, folder and files."""
    lines = [exports({"SLURM_JOB_NAME": str(options["job-name"])}) + 'export SLURM_SUBMIT_DIR="$rf_work"']
    if options.get("open-mode") != "append":
        lines.append("unset SLURM_OPEN_MODE")  # it is runferry's, and the job's own srun would heed it
    if folder := options.get("chdir"):
        lines.append(f"cd -- {quote(str(folder))} || exit")
    if _REDIRECTIONS.keys() & options.keys():
        lines.append(_REDIRECT)
    mode = quote(str(options.get("open-mode", "truncate")))
    if "output" in options:
        lines.append(f"rf_open {quote(str(options['output']))} {mode}; rf_stdout=$rf_file")
    if spec.script:
        lines.append('rf_point repo "$rf_work"; rf_point output "$rf_folder"')
    if "error" in options:
        lines.append(f"rf_open {quote(str(options['error']))} {mode}; rf_error=$rf_file")
    if "input" in options:
        lines.append(f"rf_expand {quote(str(options['input']))}; rf_input=$rf_file")
    return lines


def redirections(options: Options) -> str:
    """For the task. Descriptors 7 and 8 are those from which its files are copied to the log."""
    chosen = [text for name, text in _REDIRECTIONS.items() if name in options]
    return " ".join([*chosen, "7<&- 8<&-"]) if chosen else ""
