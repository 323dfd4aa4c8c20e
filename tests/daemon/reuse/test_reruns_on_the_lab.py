"""Re-runs on real Slurm, storage and a registry."""

import json
import shutil
from pathlib import Path

import pytest

from runferry.model.config.load import load_config
from tests.support.lab import lab_env
from tests.support.slurm import slurm, ssh_settings
from tests.support.waiting import until


@pytest.mark.slurm
async def test_one_failure_of_twenty_costs_one_job(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 1})
    run_file = f"""
    rerun: failed
    jobs:
      test:
        matrix: {{n: {list(range(20))}}}
        fail-fast: false
        checkout: false
        run: |
          echo "shard $MATRIX_N"
          test "$MATRIX_N" != 7 || ! mkdir "$RUNFERRY_SHARED/failed-once" 2>/dev/null
    """

    def submitted():
        prefix = f"rf-{load_config(stack.config_file).instance}-"
        return sum(name.startswith(prefix) for name in slurm("squeue", "-h", "-t", "all", "-o", "%j").split())

    first = await stack.run(run_file)
    assert (first.code, submitted()) == (1, 20), first.output
    second = await stack.run(run_file, job=first.ci_job.run.rerun())
    assert (second.code, submitted()) == (0, 21), second.output
    sources = [job["reused_from"] for job in second.result["jobs"]]
    assert sources == [None if n == 7 else first.result["request"] for n in range(20)]
    assert (second.log("test-3"), stack.check("runferry: ci").conclusion) == ("shard 3\n", "success")


@pytest.mark.slurm
@pytest.mark.tools
@pytest.mark.registry
async def test_an_image_is_carried_until_its_tag_moves_or_its_file_is_replaced(stack, cluster_folder, images):
    """The daemon does not know the registry, so the digests are those that the jobs and the login node learn."""
    registry, file = lab_env("registry"), cluster_folder / "nightly.sqsh"
    setup = [f"export PATH=$PATH:{lab_env('tools')['TOOLS_BIN']} APPTAINER_CACHEDIR={cluster_folder}/cache"]
    setup.append("export APPTAINER_NOHTTPS=1 APPTAINER_UNSQUASH=1")
    dgx = {"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 1} | ssh_settings()
    stack.use(
        dgx=dgx | {"container_runtime": "apptainer", "setup": setup},
        pyxis=dgx | {"workspace": f"{dgx['workspace']}2"},
    )
    (cluster_folder / "password").write_text(registry["REGISTRY_PASSWORD"])
    stack.config["secrets"], stack.policy["secrets"] = (
        {"LOGIN": {"file": str(cluster_folder / "password")}},
        ["LOGIN"],
    )
    images.push_runnable("latest"), file.write_text("old")
    run_file = f"""
    rerun: failed
    defaults: {{target: pyxis, checkout: false}}
    jobs:
      tag:
        target: dgx
        image: {images.repository}:latest
        credentials: {{username: {registry["REGISTRY_USER"]}, password-secret: LOGIN}}
        run: "true"
      file: {{image: {file}, run: "true"}}
      red: {{run: "false"}}
    """
    first = await stack.run(run_file)
    assert [job["conclusion"] for job in first.result["jobs"]] == ["success", "success", "failure"], (
        first.output
    )
    second = await stack.run(run_file, job=first.ci_job.run.rerun())
    assert [job["attempts"] for job in second.result["jobs"]] == [0, 0, 1], second.output

    images.push("latest"), file.write_text("new")
    third = await stack.run(run_file, job=second.ci_job.run.rerun())
    assert [job["attempts"] for job in third.result["jobs"]] == [1, 1, 1], third.output
    assert f"the image {file} has changed: file" in third.stdout and "latest has changed: tag" in third.stdout


@pytest.mark.s3
@pytest.mark.registry
async def test_a_carried_job_keeps_its_files_and_a_job_whose_inputs_are_gone_runs(
    stack, bucket, images, tmp_path
):
    bucket.serve(stack)
    stack.config["registries"] = {images.host: images.settings}
    stack.config["destinations"] = {"board": {"path": str(tmp_path / "board")}}
    stack.policy |= {"publish": ["board"], "badges": True}
    images.push("steady"), images.push("moving")
    run_file = f"""
    rerun: failed
    badge: true
    publish: {{files: model.txt, to: board, folder: "${{{{ github.run_attempt }}}}"}}
    jobs:
      kept: &job
        image: {images.repository}:steady
        run: |
          echo "attempt $GITHUB_RUN_ATTEMPT" | tee model.txt
          echo "$RUNFERRY_SHARED" >{tmp_path}/shared
          echo '<testsuite><testcase name="a"/></testsuite>' >report.xml
        tests: report.xml
        artifacts: model.txt
      moved: {{<<: *job, image: "{images.repository}:moving"}}
      deleted: *job
      flaky: {{run: test $GITHUB_RUN_ATTEMPT = 4}}
    """

    async def attempt(earlier=None):
        client = await stack.run(run_file, job=earlier and earlier.ci_job.run.rerun())
        await until(lambda: not list(stack.state_dir.glob("requests/*/jobs/*/artifacts")), "the uploads")
        names = ("kept", "moved", "deleted")
        texts = [(client.out / name / "artifacts/model.txt").read_text() for name in names]
        assert texts == [client.log(name) for name in names], client.output
        published = tmp_path / "board" / str(client.ci_job.attempt)
        assert texts == [(published / name / "model.txt").read_text() for name in names]
        return client, [int(text.split()[1]) for text in texts]

    first, _ = await attempt()
    images.push("moving")
    [key] = [key for key in bucket.stored() if key.endswith("/deleted/artifacts/model.txt")]
    bucket.client.delete_object(Bucket=bucket.name, Key=key)
    second, ran_in = await attempt(first)
    assert ran_in == [1, 2, 2]
    assert "the artifacts were not found in storage: deleted" in second.stdout
    third, ran_in = await attempt(second)
    assert ran_in == [1, 2, 2]
    [badge] = [key for key in bucket.stored() if "badges/" in key]
    assert "3" in json.loads(bucket.get(badge))["message"]

    shutil.rmtree(Path((tmp_path / "shared").read_text().strip()))
    fourth, ran_in = await attempt(third)
    assert (fourth.code, ran_in) == (0, [4, 4, 4])
