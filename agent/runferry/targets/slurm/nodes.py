"""Slurm's nodes: their names, how a job checks their health, and how it keeps away from some."""

from collections.abc import Callable, Sequence
from pathlib import Path
from shlex import quote

from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import JobSpec
from runferry.targets.slurm import hostlist
from runferry.targets.slurm.components import components_of
from runferry.targets.slurm.options import Options
from runferry.targets.workspace import health

SRUN_SECONDS = 30  # for the check's step to start and end
TEST_SECONDS = 5

_ON_EACH_NODE = Path(__file__).with_name("health.sh").read_text()
_NODES_OF_JOB = "local count=$SLURM_JOB_NUM_NODES names=\n"
# A step has no nodes until it has run. So it is checked only after a failure, and its allocation before.
_NODES_OF_STEP = """\
[ -s "$rf_dir/job/nodes" ] || return
local count=$(wc -l <"$rf_dir/job/nodes") names=$(paste -sd, "$rf_dir/job/nodes")
"""


def checks_health(config: SlurmConfig, spec: JobSpec) -> bool:
    """Not for a script that pyxis runs: the check would run in the job's image, which could say anything."""
    if not (config.health_check and spec.script):
        return bool(config.health_check)
    by_key = spec.image and config.container_runtime == "pyxis"
    return not by_key and "container-image" not in components_of(config.defaults, spec)[0]


def health_check(config: SlurmConfig, spec: JobSpec) -> str:
    """For `Frame.health_check`."""
    if not checks_health(config, spec):
        return ""
    seconds = f"rf_srun_seconds={config.health_check_seconds + SRUN_SECONDS}\n"
    nodes = _NODES_OF_STEP if spec.allocation else _NODES_OF_JOB
    return health.around_job(config, '"$SLURMD_NODENAME"', seconds + nodes + _ON_EACH_NODE)


def submit_avoiding(
    avoid: Sequence[Sequence[str]],
    components: list[Options],
    sbatch: Callable[[list[Options]], str],
    log: str,
) -> str:
    """Shell text that submits with the first of `Launch.avoid` that Slurm says leaves the job somewhere to run.

    `sbatch` gives the command for a list of components.
    """
    text = ""
    for nodes in avoid:
        names = ",".join(nodes)
        narrowed = [
            each | {"exclude": f"{each.get('exclude', '')},{names}".lstrip(",")} for each in components
        ]
        test = sbatch([narrowed[0] | {"test-only": True}, *narrowed[1:]])
        note = quote(f"runferry: Slurm found no place for the job without {names}, so it may run there")
        text += (
            f'if (sbatch() {{ within {TEST_SECONDS} sbatch "$@"; }}; {test}) >/dev/null 2>&1 ||\n'
            f"{{ echo {note} >>{quote(log)}; false; }}; then\n{sbatch(narrowed)}\nel"
        )
    return f"{text}se\n{sbatch(components)}\nfi" if text else sbatch(components)


def read_partitions(text: str) -> dict[str, list[str]]:
    """The nodes of each partition, from sinfo's `%R|%N`."""
    rows = (line.partition("|") for line in text.splitlines())
    return {name: hostlist.expand(nodes) for name, _, nodes in rows if nodes}
