"""A job whose workspace fills up while it runs."""

from tests.support.file_faults import small_disk


async def test_a_job_outlives_a_full_disk_and_its_log_says_that_it_was_cut(local_target, tmp_path):
    (tmp_path / "disk").mkdir()
    with small_disk(tmp_path / "disk", 4096):
        await local_target.restart(workspace=str(tmp_path / "disk"))
        run = await local_target.run("cat /dev/zero >filler || :; seq 50000; rm filler; echo after")
        assert run.outcome.conclusion == "success", run.log[-500:]
        assert run.log.endswith(
            "after\n\nrunferry: the workspace was full, so a part of this log is missing\n"
        )
