"""The keys of a job. Each becomes the field of that name in `JobSpec`."""

import re
from collections.abc import Collection

from pydantic import JsonValue

from runferry.model.common.expressions import EXPRESSION, NAME, OPENING
from runferry.model.common.from_actions import advice, advice_for_lookup
from runferry.model.common.wording import quoted
from runferry.model.common.yaml import Located, Node, to_data
from runferry.model.data.late_values import flag_or_text
from runferry.model.data.plan import Allocation, Checkout, Credentials, RetryOn, Reuse, TextFile
from runferry.model.runfile.keys.conditions import CONDITION
from runferry.model.runfile.keys.environment import env_name, env_value, matrix_variable, passed_name
from runferry.model.runfile.keys.handover import taking_outputs
from runferry.model.runfile.keys.matrix import MATRIX_SCHEMA
from runferry.model.runfile.keys.results import METRICS, TESTS
from runferry.model.runfile.syntax import values
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import (
    ANY_SCALAR,
    BOOLEAN,
    CONTROL_CHARACTER,
    LINE,
    TEXT,
    BadValueError,
    Key,
    Section,
    Shape,
    choice,
    converted,
    many,
    mapping_or,
    matching,
    named,
    one_line,
    read_elsewhere,
    scalar_node,
    section,
    switch_or_section,
    up_to,
    whole_number,
)
from runferry.model.runfile.syntax.shell_text import refuse_invisible_faults, refuse_sbatch_lines
from runferry.model.runfile.syntax.values import DECIMAL, GLOB, GLOB_OR_PREFIX, glob_list

MAX_PATTERNS = 20  # each is a pass over the whole log
MAX_AGE_HOURS = 720  # of a pass that is reused


def _read_run(node: Node, scope: Scope, key: str) -> str:
    scalar = scalar_node(node, key)
    if OPENING in scalar.text:
        raise scalar.within(scalar.text, scalar.text.index(OPENING)).error(
            "nothing is substituted into 'run', so ${{ }} cannot be used there. "
            + _instead_of(EXPRESSION.findall(scalar.text)[0][0].strip(), scope)
        )
    text = scope.text(scalar)
    if not text.strip():
        raise node.error("'run' is empty.")
    refuse_invisible_faults(text, scalar)
    refuse_sbatch_lines(text, scalar)
    return text


def _instead_of(lookup: str, scope: Scope) -> str:
    """How `run` gets at the value of this lookup."""
    name = lookup.partition(".")[2]
    variable = {
        "job.id": "RUNFERRY_JOB_ID",
        "job.cache": "RUNFERRY_CACHE",
        "github.workspace": "GITHUB_WORKSPACE",
        f"vars.{name}": name,
        f"matrix.{name}": matrix_variable(lookup),
    }.get(lookup)
    if lookup.startswith("github.") and lookup in scope.values:
        variable = matrix_variable(lookup)
    if variable and NAME.fullmatch(lookup):
        return f'Values arrive as environment variables: write "${variable}" for {lookup}.'
    return advice_for_lookup(lookup) or "Set a variable to it under 'env', and use that."


def _read_script(node: Node, scope: Scope, key: str) -> TextFile:
    script = values.FILE.read(node, scope, key)
    refuse_invisible_faults(script.text, Located(script.path, 1))
    return TextFile(path=script.path, text=script.text.removesuffix("\n") + "\n")


def _read_data(node: Node, scope: Scope, key: str) -> JsonValue:
    return to_data(scope.looked_up(node))


def _printable(name: str) -> None:
    if not name.strip() or CONTROL_CHARACTER.search(name) or OPENING in name:
        raise BadValueError("must be one line of text, with no expression")


def _sbatch_option(name: str) -> None:
    if not re.fullmatch("[a-z][a-z0-9_-]*", name):
        raise BadValueError("must be a long sbatch option without its leading dashes, such as partition")


def _retry_on(exit_codes: tuple[int, ...] = (), patterns: tuple[str, ...] = ()) -> RetryOn:
    if not (exit_codes or patterns):
        raise BadValueError("needs 'exit-codes' or 'patterns'")
    if len(patterns) > MAX_PATTERNS:
        raise BadValueError(f"takes at most {MAX_PATTERNS} patterns")
    return RetryOn(exit_codes=exit_codes, patterns=patterns)


def _hours(text: str) -> float:
    if not (re.fullmatch(DECIMAL, text) and 0 < float(text) <= MAX_AGE_HOURS):
        raise BadValueError(f"must be a number of hours above 0 and up to {MAX_AGE_HOURS}")
    return float(text)


_REUSE = switch_or_section(
    Reuse,
    {
        "paths": Key(
            glob_list(GLOB, may_be_empty=False), "Globs of the files that count. Default: the whole tree."
        ),
        "max-age-hours": Key(one_line(_hours), "How old the pass may be. Default: 24."),
    },
)
_DATA = Shape(_read_data, {})
_SECRET = one_line(passed_name)
_REPLACEMENT = mapping_or(
    TEXT,
    section(
        lambda file: file.text, {"file": Key(values.FILE, "A file whose text is put in.", required=True)}
    ),
)
_SUBMODULES = converted(
    matching(
        "(?i:true|false|recursive)",
        "true, false or recursive",
        {"anyOf": [BOOLEAN.schema, {"const": "recursive"}]},
    ),
    lambda word: word.lower() != "false",
)
_CHECKOUT = switch_or_section(
    Checkout,
    {
        "submodules": Key(_SUBMODULES, "Include submodules, and theirs."),
        "lfs": Key(BOOLEAN, "Include Git LFS files."),
        "fetch-depth": Key(
            whole_number(0, 10**6), "Commits of history, or 0 for all with branches and tags."
        ),
    },
)
_CREDENTIALS = section(
    Credentials,
    {
        "username": Key(
            matching(r"[^\s:]+", "a user name without spaces or ':'"), "The user.", required=True
        ),
        "password-secret": Key(_SECRET, "The name of the secret that holds the password.", required=True),
        "registry": Key(matching(r"[\w.-]+(:\d+)?", "a host such as ghcr.io"), "Default: the image's."),
    },
)
_RETRY_ON = section(
    _retry_on,
    {
        "exit-codes": Key(many(whole_number(1, 255)), "Exit codes, such as 75."),
        "patterns": Key(many(LINE), "Plain text to find in the attempt's log."),
    },
)
_NEEDS_SCHEMA = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}

JOB = Section(
    {
        "name": Key(read_elsewhere(ANY_SCALAR), "The name of the job's check. Default: its key."),
        "target": Key(
            many(LINE, may_be_empty=False),
            "Where it runs, or a list in order of preference. Default: the repository's only target.",
        ),
        "overflow-minutes": Key(
            values.MINUTES, "How long it waits on a target before it also queues on the next. Default: 2."
        ),
        "allocation": Key(
            one_line(lambda name: Allocation(name=name)), "The entry of 'allocations' in which it runs."
        ),
        "login-node": Key(BOOLEAN, "Run it on the host where sbatch runs, and not in Slurm. Default: false."),
        "run": Key(Shape(_read_run, ANY_SCALAR), "Shell commands, run once per task on any kind of target."),
        "script": Key(Shape(_read_script, ANY_SCALAR), "An sbatch script in the repository."),
        "args": Key(taking_outputs(many(TEXT)), "The script's arguments."),
        "manifest": Key(values.FILE, "A file of Kubernetes objects in the repository."),
        "replace": Key(
            taking_outputs(named(_REPLACEMENT, _printable, is_text=True)),
            "Words to replace in the manifest's values.",
        ),
        "set": Key(
            taking_outputs(named(_DATA, _printable)), "Values to set in the manifest, by Kind[/name].a.b[0]."
        ),
        "main-container": Key(LINE, "The container whose failure ends the job. Default: the first."),
        "needs": Key(read_elsewhere(_NEEDS_SCHEMA), "Keys of the jobs that must end first."),
        "workspace": Key(
            read_elsewhere({"type": "string"}), "The key of the job in whose folder it continues."
        ),
        "download": Key(many(LINE), "Keys under 'needs', whose artifacts it gets in its workspace."),
        "if": Key(CONDITION, "After which outcome of its needs it runs, or a lookup that must be true."),
        "lock": Key(up_to(100), "The repository's jobs with this lock run one at a time."),
        "reuse": Key(_REUSE, "Do not run it if the same job has passed on the same files."),
        "continue-on-error": Key(BOOLEAN, "Its failure does not fail the request."),
        "matrix": Key(read_elsewhere(MATRIX_SCHEMA), "One job for each combination, as in Actions."),
        "fail-fast": Key(BOOLEAN, "A failure cancels the rest of the matrix. Default: true."),
        "max-parallel": Key(whole_number(1), "The most jobs of the matrix at once."),
        "retries": Key(whole_number(0, 10), "Further attempts after a fault of the cluster. Default: 2."),
        "retry-on": Key(_RETRY_ON, "Failures of the job's own that also use its retries."),
        "timeout-minutes": Key(values.MINUTES, "The longest run time. Default: 360."),
        "silence-minutes": Key(values.MINUTES, "The longest time without output. Default: no limit."),
        "queue-timeout-minutes": Key(values.MINUTES, "The longest wait to start. Default: 1440."),
        "image": Key(taking_outputs(values.IMAGE), "The container image."),
        "credentials": Key(_CREDENTIALS, "A login for pulling images."),
        "entrypoint": Key(BOOLEAN, "Go through the image's entrypoint. Default: false."),
        "working-directory": Key(values.WORKING_DIRECTORY, "Where it starts. Default: the workspace."),
        "mounts": Key(many(values.MOUNT), "Folders for the container, as SOURCE:/DESTINATION[:ro]."),
        "nodes": Key(whole_number(1, 100_000), "How many nodes."),
        "gpus-per-node": Key(whole_number(0, 1024), "GPUs on each node."),
        "tasks-per-node": Key(whole_number(1, 4096), "Tasks on each node. Default: 1."),
        "launch": Key(
            choice("each", "once"), "Start 'run' for each task (default), or once, to call srun or mpirun."
        ),
        "cpus-per-node": Key(whole_number(1, 65_536), "CPUs on each node."),
        "memory": Key(values.SIZE, "Memory on each node, such as 64G.", field="memory_bytes"),
        "shm-size": Key(values.SIZE, "The size of /dev/shm on Kubernetes.", field="shm_bytes"),
        "slurm": Key(taking_outputs(named(one_line(flag_or_text), _sbatch_option)), "Long sbatch options."),
        "kubernetes": Key(named(_DATA, _printable), "A patch to the pod spec."),
        "env": Key(
            taking_outputs(named(converted(TEXT, env_value), env_name, is_text=True)),
            "Environment variables.",
        ),
        "secrets": Key(many(_SECRET), "Secrets that it gets as environment variables."),
        "checkout": Key(_CHECKOUT, "What it gets of the repository, or false for nothing."),
        "logs": Key(glob_list(GLOB), "Globs of files to follow live, beside its own output."),
        "tests": Key(TESTS, "Test reports, which must show a pass and no failure."),
        "artifacts": Key(glob_list(GLOB_OR_PREFIX), "Globs or s3:// prefixes of files to keep."),
        "metrics": Key(METRICS, "Metrics to hold to a baseline."),
    },
    hints={
        **advice("job"),
        "command": "Did you mean 'run'?",
        "gpus": "Did you mean 'gpus-per-node'?",
        "cpus": "Did you mean 'cpus-per-node'?",
        "timeout": "Did you mean 'timeout-minutes'?",
        "time": "Did you mean 'timeout-minutes'?",
        "partition": "sbatch options go under 'slurm'.",
        "account": "sbatch options go under 'slurm'.",
    },
)

BODIES = ("run", "script", "manifest")
OUTSIDE_A_MANIFEST = (
    *("image", "entrypoint", "working-directory", "mounts", "checkout", "download", "logs", "slurm"),
    "workspace",
    *("nodes", "gpus-per-node", "tasks-per-node", "cpus-per-node", "memory"),
)
SET_BY_ALLOCATION = ("target", "overflow-minutes", "slurm")
NOT_ON_LOGIN_NODE = (
    *("allocation", "slurm", "kubernetes", "image", "entrypoint", "credentials", "mounts", "shm-size"),
    *("nodes", "gpus-per-node", "tasks-per-node", "cpus-per-node", "memory", "launch"),
)
SET_BY_WORKSPACE = ("checkout", "download")
COMPANIONS: dict[str, tuple[str, ...]] = {  # a key, and those of which it needs one beside it
    **dict.fromkeys(OUTSIDE_A_MANIFEST, ("run", "script")),
    **dict.fromkeys(("replace", "set", "main-container"), ("manifest",)),
    **dict.fromkeys(("fail-fast", "max-parallel"), ("matrix",)),
    "silence-minutes": ("run", "script"),
    "args": ("script",),
    "shm-size": ("run",),
    "allocation": ("run",),
    "launch": ("run",),
    "login-node": ("run",),
    "kubernetes": ("run", "manifest"),
    "credentials": ("image", "script", "manifest"),
    "entrypoint": ("image",),
}


def why_no_effect(name: str, keys: Collection[str]) -> str | None:
    """None if this key has an effect in a job with these keys. Otherwise the words that follow "has no effect"."""
    if "login-node" in keys and "run" in keys:
        if name in NOT_ON_LOGIN_NODE:
            return "beside 'login-node', which runs the job as one plain process"
    elif name in SET_BY_ALLOCATION and "allocation" in keys and "run" in keys:
        return "beside 'allocation', which decides where the job runs"
    lacks_companion = name in COMPANIONS and not any(companion in keys for companion in COMPANIONS[name])
    if lacks_companion and "manifest" in keys and name in OUTSIDE_A_MANIFEST:
        return "on a manifest, which runs as it is. 'set' can edit it"
    if name in SET_BY_WORKSPACE and "workspace" in keys:
        return (
            "beside 'workspace', whose files the job gets as they are. Move it to the job that begins there"
        )
    return f"in a job without {' or '.join(map(quoted, COMPANIONS[name]))}" if lacks_companion else None
