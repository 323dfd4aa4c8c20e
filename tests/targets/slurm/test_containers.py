"""Jobs with an `image`. The lab's pyxis shows a task its flags and starts no container; its Apptainer is real."""

import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from runferry.model.data.plan import Mount
from runferry.targets.interface import Login
from runferry.targets.workspace.files import read_step_files
from tests.support.lab import lab_env

pytestmark = pytest.mark.slurm

DATA = Mount(source="/usr/share", destination="/data", read_only=True)


def flags(output):
    return dict(re.findall(r"^FAKE_PYXIS_(\w+)=(.*)$", output.decode(), re.MULTILINE))


async def test_pyxis_starts_all_tasks_in_one_step(slurm_over_ssh):
    keys = {"nodes": 2, "tasks_per_node": 2, "entrypoint": True, "mounts": [DATA]}
    run = await slurm_over_ssh.run("env", image="ghcr.io/nvidia/jax:axlearn", **keys)
    assert run.outcome.conclusion == "success"
    given = flags(run.streams["rank 3"])
    assert given["container_image"] == "ghcr.io#nvidia/jax:axlearn"
    assert b"\nSLURM_STEP_ID=0\n" in run.streams["rank 3"]
    assert (given["container_entrypoint"], given["no_container_mount_home"]) == ("1", "1")
    work, *mounts = given["container_mounts"].split(",")
    assert work == f"{given['container_workdir']}:{run.folder}/work"
    assert "/usr/share:/data:ro" in mounts


async def test_pyxis_runs_the_entrypoint_and_a_cancelled_job_leaves_no_image(slurm_here, tmp_path):
    (unpacked := tmp_path / "enroot").mkdir()
    await slurm_here.restart(setup=(f"export ENROOT_DATA_PATH={unpacked}",))
    run = await slurm_here.start("env; echo up; sleep 600", image="a", entrypoint=True)
    await slurm_here.until_logged(run, "\nup\n")
    assert flags(run.streams[""])["container_entrypoint"] == "1"
    assert list(unpacked.iterdir()), "is the lab older than fake-pyxis.c?"
    await slurm_here.cancel(run)
    await slurm_here.finish(run)
    assert not list(unpacked.iterdir())


async def test_pyxis_takes_tasks_for_each_gpu(slurm_here):
    run = await slurm_here.run("env", image="a.io/b", slurm={"ntasks-per-gpu": "2", "gpus": "1"})
    assert run.outcome.conclusion == "success", run.log
    assert [flags(run.streams[f"rank {rank}"])["container_image"] for rank in (0, 1)] == ["a.io#b"] * 2


async def test_a_registry_login_is_a_private_file_outside_the_container(slurm_over_ssh):
    script = 'stat -c %a "$ENROOT_CONFIG_PATH/.credentials"; cat "$ENROOT_CONFIG_PATH/.credentials"; env'
    run = await slurm_over_ssh.run(script, image="ghcr.io/a/b", logins=[Login("ghcr.io", "ci", "s3cr3t")])
    assert run.log.startswith("600\nmachine ghcr.io login ci password s3cr3t\n")
    assert run.log.count("s3cr3t") == 1
    sources = [mount.partition(":")[0] for mount in flags(run.streams[""])["container_mounts"].split(",")]
    assert not any(f"{run.folder}/job/private/.credentials".startswith(source) for source in sources)
    await slurm_over_ssh.target.release([run.handle])
    assert not list(run.folder.rglob(".credentials"))


async def test_the_login_also_reaches_the_host_that_the_registry_names_for_tokens(slurm_here):
    async def challenge(_):
        return web.Response(status=401, headers={"WWW-Authenticate": 'Bearer realm="http://localhost:1/jwt"'})

    await slurm_here.restart(setup=("enroot() { false; }; export ENROOT_ALLOW_HTTP=y no_proxy=127.0.0.1",))
    async with RawTestServer(challenge) as registry:
        script = '#!/bin/sh\ncat "$ENROOT_CONFIG_PATH/.credentials"'
        run = await slurm_here.run(
            script=script, logins=[Login(f"127.0.0.1:{registry.port}", "ci", "s3cr3t")]
        )
    assert run.log.splitlines() == [
        f"machine {host} login ci password s3cr3t" for host in ("127.0.0.1", "localhost")
    ]


@pytest.mark.registry
async def test_the_credentials_file_logs_in_as_enroot_uses_it_whatever_setup_says(slurm_over_ssh, images):
    """enroot hands the file to curl."""
    images.push("latest")
    registry = lab_env("registry")
    await slurm_over_ssh.restart(setup=("export ENROOT_CONFIG_PATH=$HOME/enroot",))
    script = (
        f'curl -sf --netrc-file "$ENROOT_CONFIG_PATH/.credentials" {images.host}/v2/{images.path}/tags/list'
    )
    right, wrong = await slurm_over_ssh.submit(
        *(
            slurm_over_ssh.prepare(
                script,
                image=images.repository,
                logins=[Login(images.host, registry["REGISTRY_USER"], password)],
            )
            for password in (registry["REGISTRY_PASSWORD"], "wrong")
        )
    )
    await slurm_over_ssh.finish(right, wrong)
    assert json.loads(right.log)["tags"] == ["latest"]
    assert wrong.outcome.exitcode == 22


async def test_a_jobs_variables_do_not_steer_what_starts_its_container(slurm_over_ssh):
    env = {"SLURM_NTASKS": "5", "PATH": "/nowhere", "KEPT": "yes"}
    run = await slurm_over_ssh.run('echo "$PATH $KEPT"', image="a", entrypoint=True, env=env)
    assert run.log == "/nowhere yes\n"


async def test_a_script_may_name_its_own_container(slurm_over_ssh):
    script = "#!/bin/bash\n#SBATCH --container-image=a.io\\#b --container-mounts=/x:/y\nenv\n"
    await slurm_over_ssh.restart(setup=("module load not-in-the-image",))
    own, by_key = await slurm_over_ssh.submit(
        slurm_over_ssh.prepare(script=script), slurm_over_ssh.prepare(script=script, image="c.io/d")
    )
    await slurm_over_ssh.finish(own, by_key)
    assert [flags(run.streams[""])["container_image"] for run in (own, by_key)] == ["a.io#b", "c.io#d"]
    assert ["no_container_mount_home" in flags(run.streams[""]) for run in (own, by_key)] == [False, True]
    assert {f"{own.folder}:{own.folder}", "/x:/y"} <= set(
        flags(own.streams[""])["container_mounts"].split(",")
    )


def login_to(images):
    registry = lab_env("registry")
    return Login(images.host, registry["REGISTRY_USER"], registry["REGISTRY_PASSWORD"])


async def use_apptainer(driver, images, folder):
    setup = (
        f"export PATH=$PATH:{lab_env('tools')['TOOLS_BIN']} APPTAINER_CACHEDIR={folder}/cache",
        "export APPTAINER_NOHTTPS=1 APPTAINER_UNSQUASH=1",
    )
    await driver.restart(container_runtime="apptainer", setup=setup)
    return login_to(images)


@pytest.mark.tools
@pytest.mark.registry
async def test_apptainer_pulls_with_a_login_and_runs_an_image_that_has_no_bash(
    slurm_over_ssh, images, cluster_folder
):
    image = f"{images.repository}:latest@{images.push_runnable('latest')}"
    login = await use_apptainer(slurm_over_ssh, images, cluster_folder)
    script = """
        read -r note <note; echo "$RUNFERRY_RANK $note $TOKEN" /bin/* >"$RUNFERRY_RANK.txt"
        echo "rank$RUNFERRY_RANK=1" >>"$GITHUB_OUTPUT"; echo "# Hi" >>"$GITHUB_STEP_SUMMARY"
        test -d /data/doc; test -z "$APPTAINER_DOCKER_PASSWORD"
        false; echo not reached
    """
    keys = {"image": image, "mounts": [DATA], "files": {"note": "hi\n"}, "values": {"TOKEN": "t0ken"}}
    passing, failing, denied = await slurm_over_ssh.submit(
        slurm_over_ssh.prepare(
            script.replace("false;", "exit;"),
            nodes=2,
            entrypoint=True,
            env={"GREETING": "hey"},
            logins=[login],
            **keys,
        ),
        slurm_over_ssh.prepare(script, logins=[login], **keys),
        slurm_over_ssh.prepare("true", image=f"{images.repository}:latest"),
    )
    await slurm_over_ssh.finish(passing, failing, denied)
    assert passing.outcome.conclusion == "success", b"".join(passing.streams.values()).decode()
    assert b"entry hey\n" in passing.streams["rank 1"]
    files, _ = await slurm_over_ssh.collect(passing, "*.txt")
    assert files == {f"{rank}.txt": b"%d hi t0ken /bin/sh\n" % rank for rank in (0, 1)}
    folder = slurm_over_ssh.target.folder
    output, summary = await read_step_files(
        folder, passing.handle, await folder.markers_of(passing.handle.mark)
    )
    assert (sorted(output.split()), summary) == ([b"rank0=1", b"rank1=1"], b"# Hi\n" * 2)
    assert failing.outcome.exitcode == 1
    assert not re.search("entry|not reached", failing.log)
    assert denied.outcome.conclusion == "failure"
    assert "authentication required" in denied.log


@pytest.mark.tools
@pytest.mark.registry
@pytest.mark.parametrize("max_images_mb", [100, 0])
async def test_no_cache_gives_a_private_image_to_a_job_without_a_login(
    slurm_over_ssh, images, cluster_folder, max_images_mb
):
    """Apptainer has a cache of its own, which all jobs of the user share."""
    image = f"{images.repository}@{images.push_runnable('latest')}"
    await slurm_over_ssh.restart(max_images_mb=max_images_mb)
    login = await use_apptainer(slurm_over_ssh, images, cluster_folder)
    allowed = await slurm_over_ssh.run("true", image=image, logins=[login])
    assert allowed.outcome.conclusion == "success", allowed.log
    denied = await slurm_over_ssh.run("true", image=image)
    assert (denied.outcome.conclusion, "authentication required" in denied.log) == ("failure", True), (
        denied.log
    )


@pytest.mark.registry
async def test_pyxis_gets_the_file_that_enroot_imported_once(slurm_over_ssh, images, cluster_folder):
    """enroot is a stand-in, which writes its arguments into the file."""
    digest = images.push("latest")
    (cluster_folder / "enroot").write_text('#!/bin/sh\necho "$1 $2 $4" >"$3"\n')
    (cluster_folder / "enroot").chmod(0o755)
    await slurm_over_ssh.restart(setup=(f"export PATH=$PATH:{cluster_folder} ENROOT_ALLOW_HTTP=y",))
    script = 'cat "$FAKE_PYXIS_container_image"'
    runs = [slurm_over_ssh.prepare(script, image=images.repository, logins=[login_to(images)]) for _ in "ab"]
    await slurm_over_ssh.finish(*await slurm_over_ssh.submit(*runs))
    assert all(
        run.log.endswith(f"import --output docker://{images.host}#{images.path}:{digest}\n") for run in runs
    )
    assert sum("fetching the image" in run.log for run in runs) == 1
