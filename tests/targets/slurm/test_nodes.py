"""How many CPUs an allocation asks for, where a core has several threads."""

import pytest

from runferry.model.data.plan import AllocationBody, JobSpec
from runferry.targets.slurm.nodes import in_whole_cores, read_groups
from runferry.targets.slurm.sbatch.components import components_of

SINFO = """a banner
gpu*|72|2|18|g[1-2]
gpu*|8|1|4|small
plain|64|2|32|p1
"""


@pytest.mark.parametrize(
    ("side_by_side", "keys", "cpus"),
    [
        ({1: 4}, {"slurm": {"mincpus": "4"}}, 8),
        ({1: 4}, {"cpus_per_node": 4}, 8),
        ({3: 4, 14: 1}, {"slurm": {"mincpus": "14"}}, 16),
        ({2: 8}, {"cpus_per_node": 20}, 20),
        ({9: 8}, {"cpus_per_node": 72}, 72),  # no node has 80
        ({1: 4}, {"slurm": {"mincpus": "4", "partition": "plain"}}, 4),
        ({1: 4}, {"slurm": {"mincpus": "4", "partition": "unknown"}}, 4),
        ({1: 4}, {"slurm": {"mincpus": "4", "hint": "nomultithread"}}, 4),
        ({}, {"slurm": {"mincpus": "4"}}, 4),
    ],
)
def test_each_step_that_should_run_at_once_gets_whole_cores(side_by_side, keys, cpus):
    body = AllocationBody(side_by_side=side_by_side)
    spec = JobSpec(id="a", key="a", name="a", slug="a", where="ci.yml:1", body=body, **keys)
    [options] = components_of({}, in_whole_cores(spec, components_of({}, spec)[0], read_groups(SINFO)))
    assert int(options["ntasks-per-node"]) * int(options.get("cpus-per-task", 1)) == cpus
