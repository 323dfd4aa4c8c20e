"""What a run file may say about outputs and `download`, and how the values get into a job."""

import pytest

from runferry.model.data.late_values import with_outputs
from tests.support.run_files import plan_of, refusal

OUT = "${{ needs.a.outputs.x }}"
GIVER = "{run: make, artifacts: app}"


def two_jobs(taker, giver=GIVER):
    return f"jobs:\n  a: {giver}\n  b: {{{taker}}}\n"


def test_a_value_goes_into_every_key_that_takes_one_and_is_not_read_again():
    script = f"needs: a, script: a.sub, args: ['{OUT}'], image: 'jax:{OUT}', env: {{A: '{OUT}-{OUT}'}}"
    giver, job = plan_of(two_jobs(script)).jobs
    assert (giver.gives_outputs, giver.gives_artifacts, job.gives_outputs) == (True, False, False)
    value = f"{next(iter(job.awaited))} ${{{{ github.sha }}}} \\1"
    filled = with_outputs(job, {"needs.a.outputs.x": value})
    assert (filled.script.args, filled.image, filled.env["A"]) == (
        (value,),
        f"jax:{value}",
        f"{value}-{value}",
    )

    manifest = (
        f"needs: a, manifest: m.yml, replace: {{WORD: '{OUT}'}}, set: {{Job.spec: {{n: ['{OUT}', 1]}}}}"
    )
    filled = with_outputs(plan_of(two_jobs(manifest)).jobs[1], {"needs.a.outputs.x": "2"})
    assert (filled.manifest.replace, filled.manifest.set, filled.awaited) == (
        {"WORD": "2"},
        {"Job.spec": {"n": ["2", 1]}},
        {},
    )


@pytest.mark.parametrize(
    ("taker", "giver", "message"),
    [
        (f"run: x, env: {{A: '{OUT}'}}", GIVER, "A job that is listed under 'needs' has"),
        (f"run: x, needs: a, nodes: '{OUT}'", GIVER, "in 'env', 'args', 'image', 'replace', 'set' and 'if'"),
        (
            f"needs: a, manifest: m.yml, replace: {{W: {{file: '{OUT}'}}}}",
            GIVER,
            "cannot depend on an output",
        ),
        (f"run: x, needs: a, if: '{OUT}'", "{manifest: m.yml}", "a manifest has no $GITHUB_OUTPUT"),
        (
            "run: x, download: a",
            GIVER,
            "ci/run.yml:3: the job 'b' downloads 'a', which is not under its 'needs'",
        ),
        ("run: x, needs: a, download: '${{ matrix.k }}', matrix: {k: [c, a]}", GIVER, "downloads 'c'"),
        ("run: x, needs: a, download: a", "{run: make}", "which has no 'artifacts'"),
        ("manifest: m.yml, needs: a, download: a", GIVER, "'download' has no effect on a manifest"),
    ],
)
def test_what_could_never_be_handed_over_is_refused_at_once(taker, giver, message):
    assert message in refusal(two_jobs(taker, giver))
