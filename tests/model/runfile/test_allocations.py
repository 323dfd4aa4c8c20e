"""`allocations` in a run file, and the jobs that cannot fit one."""

import pytest

from tests.support.run_files import plan_of, refusal


def run_file(job, allocation="nodes: 2, gpus-per-node: 8, timeout-minutes: 60"):
    return f"allocations:\n  gpu: {{{allocation}}}\njobs:\n  a: {{{job}}}\n"


def test_the_target_and_sbatch_options_of_defaults_go_to_the_allocation():
    text = "defaults: {target: dgx, slurm: {partition: ci, constraint: h100}, allocation: gpu, nodes: 2}\n"
    text += run_file(
        "run: x, gpus-per-node: 2, cpus-per-node: 5", "nodes: 4, gpus-per-node: 8, slurm: {qos: q}"
    )
    step, script = plan_of(text + "  b: {script: a.sub}\n").jobs
    assert (step.target, step.nodes, step.allocation.nodes) == ("dgx", 2, 4)
    assert step.allocation.slurm == {"partition": "ci", "constraint": "h100", "qos": "q", "mincpus": "20"}
    assert (script.allocation, script.target) == (None, "dgx")


@pytest.mark.parametrize(
    "keys, words",
    [
        ("nodes: 3", "cannot fit the allocation 'gpu': it needs nodes: 3, and the allocation has 2"),
        ("gpus-per-node: 9", "it needs gpus-per-node: 9, and the allocation has 8"),
        ("timeout-minutes: 61", "it needs timeout-minutes: 61, and the allocation has 60"),
        ("memory: 4G", "it needs memory: 4G, and the allocation has none"),
        ("target: dgx", "'target' has no effect beside 'allocation'"),
        ("slurm: {qos: high}", "'slurm' has no effect beside 'allocation'"),
    ],
)
def test_a_job_that_cannot_be_a_step_is_refused(keys, words):
    message = refusal(run_file(f"allocation: gpu, run: x, {keys}"))
    assert message.startswith("ci/run.yml:4") and words in message


@pytest.mark.parametrize(
    "text, words",
    [
        (run_file("allocation: gpu, run: x, tasks-per-node: 3", "cpus-per-node: 2"), "the allocation has 2"),
        (run_file("allocation: gpus, run: x"), "Did you mean 'gpu'?"),
        (run_file("allocation: gpu, script: a.sub"), "'allocation' has no effect in a job without 'run'"),
        (run_file("allocation: gpu, run: x", "gpus: 8"), "Did you mean 'gpus-per-node'?"),
        (run_file("allocation: gpu, run: x", "target: [a, b]"), "takes a single value"),
    ],
)
def test_other_mistakes_are_named(text, words):
    assert words in refusal(text)
