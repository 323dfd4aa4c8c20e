import textwrap

import pytest

from tests.support.run_files import plan_of, refusal, with_job


def running(text):
    return with_job("run: |\n" + textwrap.indent(text, "  "))


@pytest.mark.parametrize(
    ("text", "line", "keys"),
    [
        ("#SBATCH --nodes=2\n#SBATCH --gpus-per-node=1\ntrain", 4, "'nodes', 'gpus-per-node', or"),
        (
            "#!/bin/bash\n# It's big\n#SBATCH -N2 -t 5 -p gpu\ntrain",
            6,
            "'nodes', 'timeout-minutes', 'slurm', or",
        ),
        ("set -x\n  #SBATCH --gres gpu:8\ntrain", 5, "'gpus-per-node', or"),
    ],
)
def test_sbatch_lines_in_run_are_refused_with_the_keys_to_write(text, line, keys):
    message = refusal(running(text))
    assert message.startswith(f"ci/run.yml:{line}: #SBATCH lines have no effect in 'run'.")
    assert f"keys {keys}" in message


@pytest.mark.parametrize(
    "text",
    [
        "sbatch --wait <<'END'\n#!/bin/sh\n#SBATCH -N 2\nsrun hostname\nEND",
        "echo '#!/bin/sh\n#SBATCH -N 2\nsrun hostname' >child.sub",
        "##SBATCH -N 2\ngrep '#SBATCH -N' child.sub",
    ],
    ids=["a here-document", "quotes", "not a directive"],
)
def test_run_may_write_a_script_that_has_sbatch_lines(text):
    assert plan_of(running(text)).jobs
