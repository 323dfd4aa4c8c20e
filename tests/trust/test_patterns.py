import pytest

from runferry.model.config.sections import StorageConfig
from runferry.trust.patterns import image_matches, is_under, reaches_storage

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("pattern", "image", "allowed"),
    [
        ("ghcr.io/acme/*", "ghcr.io/acme/jax:nightly", True),
        ("ghcr.io/acme/*", "ghcr.io#acme/jax", True),
        ("ghcr.io/acme/*", "docker://GHCR.io/acme/team/jax", True),
        ("ghcr.io/acme/*", "ghcr.io/acme-evil/jax", False),
        ("ghcr.io/acme/*", "ghcr.io.evil.test/acme/jax", False),
        ("ghcr.io/acme/*", "ghcr.io/acme/../evil/jax", False),
        ("ghcr.io/acme/*", "ghcr.io/acme/x@evil.test#jax", False),
        ("ghcr.io/acme/*", "ghcr.io/acme/jax evil.test/jax", False),
        ("ghcr.io/acme/jax", f"ghcr.io/acme/jax@{DIGEST}", True),
        ("ghcr.io/acme/jax", "ghcr.io/acme/jax2", False),
        ("ghcr.io/acme/jax:v*", "ghcr.io/acme/jax:v2", True),
        ("ghcr.io/acme/jax:v*", "ghcr.io/acme/jax", False),
        ("ghcr.io/acme/jax:v*", f"ghcr.io/acme/jax:v2@{DIGEST}", False),
        ("ubuntu", "index.docker.io/library/ubuntu:24.04", True),
        ("docker.io/library/*", "ubuntu", True),
        ("ubuntu", "evil.test/ubuntu", False),
        ("localhost:5000/*", "localhost:5000/jax:1", True),
        ("*.ecr.test/*", "123.eu.ecr.test/jax", True),
        ("*.ecr.test/*", "evil.test/x.ecr.test/jax", False),
        ("/images/*.sqsh", "/images/jax.sqsh", True),
        ("/images/*.sqsh", "/images/../home/me/jax.sqsh", False),
        ("ghcr.io/*", "/images/jax.sqsh", False),
        ("*", "any.test/thing", True),
    ],
)
def test_an_image_is_matched_by_what_it_names(pattern, image, allowed):
    assert image_matches(image, pattern) is allowed


@pytest.mark.parametrize("prefix", ["s3://results/team", "s3://results/team/"])
@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("s3://results/team/job/tests.log", True),
        ("s3://results/team/", True),
        ("s3://results/team", False),
        ("s3://results/team-b/x", False),
        ("s3://results/team*/x", False),
        ("s3://results/team/../other/x", False),
        ("s3://results/team/%2E%2E/other/x", False),
        ("s3://results2/team/x", False),
    ],
)
def test_a_prefix_grants_only_its_own_folder(prefix, url, allowed):
    assert is_under(url, prefix) is allowed


@pytest.mark.parametrize(
    ("url", "reaches"),
    [
        ("s3://results/runferry/x", True),
        ("s3://results/", True),
        ("s3://results/run", True),
        ("s3://results/*/log.txt", True),
        ("s3://results/te/x", False),
        ("s3://other/runferry/x", False),
    ],
)
def test_the_daemons_own_files_are_recognised(url, reaches):
    assert reaches_storage(url, StorageConfig(bucket="results")) is reaches
