"""While one job is in trouble, another is submitted, followed and judged as usual. bench/ has the delays."""

from functools import partial

import pytest

from tests.support import neighbours
from tests.support.file_faults import finds_in
from tests.support.slurm import ssh_settings

pytestmark = pytest.mark.slurm


@pytest.fixture
async def scene(stack, cluster_folder):
    target = {"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 2, **ssh_settings()}
    async with neighbours.open_scene(stack, target, cluster_folder) as scene:
        await stack.start()
        yield scene


@pytest.mark.parametrize(
    "trouble",
    [
        pytest.param(partial(neighbours.slow_upload, megabytes=8, megabits=1.2), id="slow_upload"),
        neighbours.many_log_files,
        neighbours.locked_secret,
        neighbours.link_in_the_lease,
        pytest.param(partial(neighbours.many_passed_jobs, jobs=3, megabytes=1, files=30), id="passed_jobs"),
    ],
)
async def test_a_neighbour_is_unaffected(scene, trouble):
    async with trouble(scene):
        await scene.neighbour()


@pytest.mark.tools
async def test_a_neighbour_of_dead_folders_is_unaffected_and_listings_do_not_pile_up(scene):
    async with neighbours.dead_folders(scene) as mark:
        await scene.neighbour()
        assert 1 <= finds_in(f"{mark}/out") <= 2


@pytest.mark.s3
async def test_a_neighbour_of_large_artifacts_is_unaffected(bucket, scene):
    async with neighbours.large_artifacts(scene, bucket, megabytes=20, megabits=4):
        await scene.neighbour()
