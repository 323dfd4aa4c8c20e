"""A job's cache, `launch: once` and mounts from the workspace, on each kind of target."""

import re
from dataclasses import replace

import pytest

from runferry.errors import InputError
from runferry.model.config.sections import LocalConfig, SlurmConfig
from runferry.model.data.marks import make_mark
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.plan import CACHE_PLACEHOLDER, Mount
from runferry.model.rules.caches import cache_name, is_trusted, target_of
from runferry.targets.interface import Launch
from runferry.targets.kinds import kind_of
from runferry.targets.kubernetes.cache_pod import RESTRICTED
from runferry.targets.kubernetes.rendering.cache import NO_CLAIM
from runferry.targets.kubernetes.rendering.render import render
from runferry.targets.launching import HINT
from tests.support.kubernetes import INSTANCE, config_of, job, only_the_lab, spec_of

OURS, THEIRS = "lab.1.trusted", "lab.1.pull-7"
SLURM, LOCAL = SlurmConfig(kind="slurm", workspace="/w"), LocalConfig(kind="local", workspace="/w")
WITH_CLAIM = config_of(cache_claim="caches", allow=["pvc:*"])
COUNT = 'test "$PLACE" = "$RUNFERRY_CACHE/c"; echo x >>"$PLACE"; echo runs $(wc -l <"$PLACE")'


def inspect(config, **keys):
    return kind_of(config).inspect(config, spec_of(**keys))


def with_cache(run, name):
    run.launch = replace(run.launch, cache=name)
    return run


def test_each_target_repository_and_scope_has_a_cache_of_its_own():
    def name(target="a.b", id=1, repository="o/r", ref="refs/heads/main", **more):
        repository = Repository(id=id, name=repository, installation=1)
        origin = Origin(
            repository=repository, sha="1", head_sha="1", ref=ref, event="push", actor="a", **more
        )
        return cache_name(target, origin)

    untrusted = [name(trusted=False, ref=ref) for ref in ("x/y", "x-y", "../1.trusted", "é" * 300)]
    untrusted += [
        name(trusted=False, pull_request=7),
        name(fork=True, pull_request=8),
        name(fork=True, run_id=7),
    ]
    trusted = [name(), name(id=2), name(target="c"), name(ref="refs/heads/other")]
    assert len({*untrusted, *trusted}) == 11
    assert (
        name(repository="o/renamed", ref="refs/heads/other") == name(ref="refs/tags/main") == "a.b.1.trusted"
    )
    assert list(filter(is_trusted, untrusted + trusted)) == trusted
    assert all(re.fullmatch(r"[\w.-]{1,60}", each) and target_of(each) == "a.b" for each in untrusted)


@pytest.mark.parametrize(
    ("config", "path"),
    [
        (SLURM, f"/w/rf-{INSTANCE}/caches/{OURS}"),
        (LOCAL, f"/w/rf-{INSTANCE}/caches/{OURS}"),
        (WITH_CLAIM, "/runferry/cache"),
    ],
)
def test_one_plan_gets_the_path_of_whichever_target_runs_it(config, path):
    spec = spec_of(run="true", env={"A": "${{ job.cache }}/a"})
    text = kind_of(config).preview(config, Launch("r", spec, make_mark(INSTANCE, spec.id, 1), cache=OURS))
    assert f"{path}/a\n" in text
    assert CACHE_PLACEHOLDER not in text


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (WITH_CLAIM, {"mounts": ["pvc:caches:/all"]}, "holds the caches of all jobs"),
        (
            WITH_CLAIM,
            {
                "kubernetes": {
                    "containers": [
                        {"name": "job", "volumeMounts": [{"name": "runferry-cache", "mountPath": "/all"}]}
                    ]
                }
            },
            "kept for runferry's own",
        ),
        (WITH_CLAIM, {"mounts": ["${{ job.cache }}/link:/x"]}, "not a folder in it"),
        (WITH_CLAIM, {"launch": "once", "nodes": 2}, "needs Slurm"),
        (SLURM, {"launch": "once", "nodes": 2, "image": "a"}, "srun --container-image"),
        (SLURM, {"mounts": ["../out:/out"]}, "without ',' or '..'"),
        (SLURM, {"mounts": ["~/data:/data"]}, "nothing expands"),
    ],
)
def test_what_a_target_cannot_offer_is_refused_by_check(config, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        inspect(config, run="true", **keys)


def test_pyxis_cannot_mount_the_workspace_of_a_script():
    with pytest.raises(InputError, match="before there is a workspace"):
        inspect(SLURM, script="a.sh", files={"a.sh": "#!/bin/sh\n"}, image="a", mounts=["out:/output"])


def test_on_kubernetes_the_check_says_when_no_claim_keeps_the_cache():
    assert inspect(config_of(), run='ls "$RUNFERRY_CACHE"').notes == (NO_CLAIM,)
    assert not inspect(config_of(), run="ls").notes
    assert not inspect(WITH_CLAIM, run='ls "$RUNFERRY_CACHE"').notes


def test_a_manifest_gets_the_cache_only_if_it_names_it():
    def mounts(script):
        spec = spec_of([job(script)])
        workload = render(WITH_CLAIM, Launch("r", spec, make_mark(INSTANCE, spec.id, 1), cache=OURS)).workload
        [container] = workload["spec"]["template"]["spec"]["containers"]
        return container["command"][-1], [each["subPath"] for each in container.get("volumeMounts", ())]

    assert mounts("ls") == ("ls", [])
    assert mounts("ls ${{ job.cache }}") == ("ls /runferry/cache", [f"rf-{INSTANCE}/{OURS}"])


@pytest.mark.parametrize("config", [SLURM, LOCAL, config_of()])
def test_check_gives_the_hint_for_a_launcher_that_each_task_would_call(config):
    assert HINT in inspect(config, nodes=2, run="make\ntime mpirun ./app").notes
    for keys in (
        {"run": "# srun a\nsrun --overlap b", "nodes": 2},
        {"run": "srun a", "launch": "once", "tasks_per_node": 2},
    ):
        assert HINT not in inspect(config, **keys).notes


@pytest.mark.slow
async def test_a_cache_outlives_requests_and_housekeeping_can_remove_it(any_target):
    async def count(name, request):
        run = any_target.prepare(COUNT, env={"PLACE": f"{CACHE_PLACEHOLDER}/c"}, request=request)
        return (await any_target.finish(*await any_target.submit(with_cache(run, name)))).log

    assert [await count(OURS, "a"), await count(THEIRS, "b")] == ["runs 1\n", "runs 1\n"]
    assert not await any_target.target.remove(await any_target.target.leftovers())
    assert await count(OURS, "c") == "runs 2\n"
    await remove_theirs(any_target.target)


async def remove_theirs(target):
    async with target.open_caches() as folder:
        assert sorted(await folder.names()) == [THEIRS, OURS]
        assert 0 < await folder.size(THEIRS) < 1 << 20
        await folder.move_away(THEIRS)
        await folder.purge()
        assert await folder.names() == [OURS]


@pytest.mark.slow
async def test_launch_once_can_call_srun_and_without_it_the_job_fails_with_the_hint(any_target):
    script = "echo first; srun sh -c 'echo task $SLURM_PROCID'"
    once, each = await any_target.submit(
        any_target.prepare(script, nodes=2, launch="once"), any_target.prepare("srun hostname", nodes=2)
    )
    await any_target.finish(once, each)
    assert (once.outcome.conclusion, sorted(once.log.splitlines())) == (
        "success",
        ["first", "task 0", "task 1"],
    )
    assert each.outcome.conclusion == "failure"
    assert HINT.encode() in b"".join(each.streams.values())


@pytest.mark.slurm
async def test_pyxis_gets_the_cache_and_folders_of_the_workspace_and_one_task_for_launch_once(slurm_over_ssh):
    mounts = [
        Mount(source="o u/t", destination="/output"),
        Mount(source=f"{CACHE_PLACEHOLDER}/hf", destination="/hf"),
    ]
    script = 'test -d "o u/t"; test -d "$RUNFERRY_CACHE/hf"; echo "$SLURM_STEP_NUM_TASKS,$FAKE_PYXIS_container_mounts"'
    run = await slurm_over_ssh.run(script, image="/a.sqsh", mounts=mounts, launch="once", tasks_per_node=2)
    cache = slurm_over_ssh.target.layout.cache(run.launch.cache)
    tasks, *given = run.log.strip().split(",")
    assert tasks == "1", run.log
    assert {f"{cache}:{cache}", f"{cache}/hf:/hf", f"{run.folder}/work/o u/t:/output"} <= set(given)


@pytest.fixture
async def target_with_claim(kube, k8s):
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    place = {"hostPath": {"path": f"/tmp/{k8s.namespace}", "type": "DirectoryOrCreate"}}
    volume = {"metadata": {"name": k8s.namespace}, "spec": size | place | {"capacity": {"storage": "1Gi"}}}
    wanted = {"volumeName": k8s.namespace, "resources": {"requests": {"storage": "1Gi"}}}
    await k8s.api.call("POST", "/api/v1/persistentvolumes", volume)
    claim = {"metadata": {"name": "caches"}, "spec": size | wanted}
    await k8s.api.call("POST", f"/api/v1/namespaces/{k8s.namespace}/persistentvolumeclaims", claim)
    yield kube.start(cache_claim="caches")
    await k8s.api.call("DELETE", f"/api/v1/persistentvolumes/{k8s.namespace}")


@pytest.mark.kubernetes
@only_the_lab
async def test_under_pod_security_restricted_a_cache_is_removed_by_its_owner(kube, k8s, target_with_claim):
    target = target_with_claim
    main = {"name": "job", "securityContext": RESTRICTED | {"runAsUser": 1234}}
    script = (
        'mkdir -p "$RUNFERRY_CACHE/a/b" && echo x >"$RUNFERRY_CACHE/a/b/c" && chmod 500 "$RUNFERRY_CACHE/a/b"'
    )
    run = with_cache(kube.prepare(run=script, kubernetes={"containers": [main]}), THEIRS)
    async with target.open_caches() as folder:
        await folder._shell("chmod 777 /claim", 30)  # as a provisioner makes a volume
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await k8s.api.call("PATCH", f"/api/v1/namespaces/{k8s.namespace}", {"metadata": {"labels": labels}})
    await kube.take(run, (await target.submit([run.launch]))[run.launch.mark]).ended()
    assert run.verdict == ("success", None, 0)

    async with target.open_caches() as folder:
        await folder.move_away(THEIRS)
        await folder.purge()
        assert (await folder._shell("id -u; find /claim -mindepth 3", 30)).split() == ["65534"]


@pytest.mark.kubernetes
@only_the_lab
async def test_on_kubernetes_each_cache_is_a_folder_of_the_claim(kube, target_with_claim):
    target = target_with_claim

    async def start(name, script=COUNT, **keys):
        run = with_cache(kube.prepare(run=script, env={"PLACE": "${{ job.cache }}/c"}, **keys), name)
        return kube.take(run, (await target.submit([run.launch]))[run.launch.mark])

    first, other = await start(OURS, launch="once", tasks_per_node=2), await start(THEIRS)
    assert [(await run.ended()).log for run in (first, other)] == ["runs 1\n", "runs 1\n"]
    mounts = ["out/deep:/output", "${{ job.cache }}:/kept:ro"]
    second = await start(OURS, f"{COUNT}; cp /kept/c /output/", mounts=mounts, artifacts=["out/**"])
    assert (await second.ended()).log == "runs 2\n"
    assert await kube.collect(second, "out/**") == ({"out/deep/c": b"x\nx\n"}, [])
    await remove_theirs(target)
