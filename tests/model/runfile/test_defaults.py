"""`defaults`, and the top-level keys that are a place for anchors."""

import pytest

from tests.support.run_files import plan_of, refusal


def jobs(defaults, **definitions):
    lines = "".join(f"  {key}: {{{keys}}}\n" for key, keys in definitions.items())
    return plan_of(f"defaults: {{{defaults}}}\njobs:\n{lines}").jobs


def test_a_jobs_own_key_wins_and_null_takes_a_default_back():
    plain, own, without = jobs(
        "image: jax, secrets: [A], entrypoint: true",
        plain="run: x",
        own="run: x, image: pax, secrets: [B]",
        without="run: x, image: null",
    )
    assert (plain.image, plain.secrets, plain.entrypoint) == ("jax", ("A",), True)
    assert (own.image, own.secrets) == ("pax", ("B",))
    assert (without.image, without.entrypoint) == (None, False)


def test_mappings_merge_but_a_login_does_not():
    [spec] = jobs(
        "env: {A: 1, B: 1}, slurm: {qos: ci}, kubernetes: {nodeSelector: {pool: a}}, image: jax, "
        "credentials: {username: ci, password-secret: NGC, registry: nvcr.io}",
        a="run: x, env: {B: 2}, slurm: {exclusive: true}, kubernetes: {nodeSelector: {gpu: h100}}, "
        "credentials: {username: me, password-secret: GHCR}",
    )
    assert (spec.env["A"], spec.env["B"]) == ("1", "2")
    assert spec.slurm == {"qos": "ci", "exclusive": True}
    assert spec.kubernetes == {"nodeSelector": {"pool": "a", "gpu": "h100"}}
    assert spec.credentials.registry is None


def test_defaults_are_read_for_each_job_of_a_matrix():
    first, second = jobs(
        "nodes: 4, env: {WHO: '${{ job.name }}'}",
        a="run: x, matrix: {n: [1, 2], include: {n: 1, nodes: 2, env: {X: y}}}, "
        "nodes: '${{ matrix.nodes }}', env: '${{ matrix.env }}'",
    )
    assert (first.nodes, first.env["WHO"], first.env["X"]) == (2, "a (1)", "y")
    assert (second.nodes, second.env["WHO"]) == (4, "a (2)")


def test_a_default_that_does_not_apply_to_a_job_does_no_harm():
    run, script, manifest = jobs(
        "image: jax, entrypoint: true, nodes: 2, args: [a], set: {Job.a: 1}, max-parallel: 2, shm-size: 1G, "
        "artifacts: [out, 's3://bucket/out']",
        run="run: x",
        script="script: a.sub",
        manifest="manifest: m.yml",
    )
    assert (run.max_parallel, run.artifacts) == (None, ("out", "s3://bucket/out"))
    assert (script.body.args, script.nodes) == (("a",), 2)
    assert (manifest.image, manifest.entrypoint, manifest.nodes) == (None, False, None)
    assert (manifest.body.set, manifest.artifacts) == ({"Job.a": 1}, ("s3://bucket/out",))


@pytest.mark.parametrize(
    ("defaults", "cause"),
    [
        ("{node: 2}", "unknown key 'node' in 'defaults'. Did you mean 'nodes'?"),
        ("{run: {working-directory: src}}", "directly under 'defaults'"),
        ("{needs: a}", "use a YAML anchor"),
        ("{nodes: many}", "must be a whole number"),
        ("[a]", "takes a mapping"),
    ],
)
def test_a_bad_default_is_refused_once_at_its_own_line(defaults, cause):
    [message] = refusal(f"jobs: {{a: {{run: x}}, b: {{run: x}}}}\ndefaults: {defaults}").splitlines()
    assert message.startswith("ci/run.yml:2: ")
    assert cause in message


def test_keys_that_start_with_a_dot_or_x_hold_anchors():
    text = """
        .big: &big {nodes: 8}
        x-command: &command make
        jobs: {a: {<<: *big, run: *command}}
    """
    [spec] = plan_of(text).jobs
    assert (spec.nodes, spec.run.text) == (8, "make")
