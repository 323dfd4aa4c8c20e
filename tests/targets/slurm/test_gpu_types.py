"""`gpus-per-node` changes the count of GPUs, and nothing else of how they were asked for."""

import pytest

from runferry.errors import InputError
from runferry.targets.slurm.sbatch.components import components_of
from tests.support.slurm import make_spec, slurm


@pytest.mark.parametrize(
    ("given", "count", "sent"),
    [
        ({}, 4, {"gpus-per-node": "4"}),
        ({"gres": "nvme:1"}, 4, {"gres": "nvme:1", "gpus-per-node": "4"}),
        ({"gres": "gpu"}, 4, {"gres": "gpu:4"}),
        ({"gres": "gpu:2"}, 4, {"gres": "gpu:4"}),
        ({"gres": "gpu:h100"}, 4, {"gres": "gpu:h100:4"}),
        ({"gres": "gpu:2080ti:1"}, 4, {"gres": "gpu:2080ti:4"}),
        ({"gres": "nvme:1,gres/gpu:quadro=2"}, 4, {"gres": "gpu:quadro:4,nvme:1"}),
        ({"gpus-per-node": "h100:2"}, 4, {"gpus-per-node": "h100:4"}),
        ({"gpus-per-node": "h100:2", "gres": "gpu:1"}, 4, {"gres": "gpu:h100:4"}),
        ({"gpus-per-node": "h100:2", "gres": "gpu:a100:1,nvme:1"}, 0, {"gres": "nvme:1"}),
    ],
)
@pytest.mark.parametrize("level", ["defaults", "slurm", "script"])
def test_the_option_and_its_type_stay(level, given, count, sent):
    lines = "".join(f"#SBATCH --{name}={value}\n" for name, value in given.items())
    keys = {"slurm": {"slurm": given}, "script": {"script": f"#!/bin/bash\n{lines}"}}.get(level, {})
    spec = make_spec(None if level == "script" else "true", gpus_per_node=count, **keys)
    [options] = components_of(given if level == "defaults" else {}, spec)
    assert {name: options[name] for name in ("gres", "gpus-per-node") if name in options} == sent


def test_a_count_for_several_types_is_refused():
    with pytest.raises(InputError, match="cannot be shared among a100 and h100 GPUs"):
        components_of({"gres": "gpu:h100:1,gpu:a100:1"}, make_spec("true", gpus_per_node=4))


@pytest.mark.slurm
async def test_slurm_is_asked_for_the_type_and_the_scripts_own_srun_runs(slurm_here):
    script = "#!/bin/bash\n#SBATCH --gres=gpu:h100:1\nsrun --gres=gpu:2 printenv CUDA_VISIBLE_DEVICES\n"
    run = await slurm_here.run(script=script, gpus_per_node=2)
    assert (run.outcome.conclusion, run.log.count(",")) == ("success", 1)
    assert "gpu:h100:2" in slurm("scontrol", "show", "job", run.attempt.native_id)
