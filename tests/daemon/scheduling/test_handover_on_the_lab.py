"""Outputs and files from job to job on real targets, and between them, with no storage."""

import re

import pytest

from tests.support.stack import stop

RUN_FILE = """
    jobs:
      build:
        target: GIVER
        secrets: [TOKEN]
        run: |
          [ ! -d .git ] || ! command -v git || git diff-index --exit-code HEAD
          mkdir -p lib && printf '#!/bin/sh\\necho app ran\\n' >app && : >lib/empty && : >lib/a.o
          head -c 300000 /dev/urandom >lib/lib.so.1 && ln -s lib.so.1 lib/lib.so && sha256sum lib/*.so* >sums
          echo rebuilt >committed && chmod 751 app && chmod 464 lib/empty
          printf 'text<<END\\n%s\\nsecond\\nEND\\nleak=%s\\n' '$(id) "$HOME"' "$TOKEN" >>"$GITHUB_OUTPUT"
          echo "### Built with $TOKEN" >>"$GITHUB_STEP_SUMMARY"
        artifacts: [app, sums, committed, "lib/**", "!lib/**/*.o"]
      leaky:
        target: GIVER
        secrets: [TOKEN]
        checkout: false
        run: echo "ELF $TOKEN" >binary
        artifacts: binary
      corrupt: {target: TAKER, needs: leaky, download: leaky, run: "true", continue-on-error: true}
      test:
        target: TAKER
        needs: build
        download: build
        env: {TEXT: "${{ needs.build.outputs.text }}"}
        run: |
          ./app && sha256sum -c sums && cat committed kept && stat -c '%n %a' app lib/empty && ls lib
          echo "$TEXT"
          echo '<testsuite><testcase name="a"/></testsuite>' >report.xml
        tests: ["*.xml", app, "lib/**"]
      bare: {target: TAKER, needs: build, download: build, checkout: false, run: ./app && test ! -e kept}
"""
LOG = """\
app ran
lib/lib.so: OK
lib/lib.so.1: OK
rebuilt
kept
app 751
lib/empty 464
empty
lib.so
lib.so.1
$(id) "$HOME"
second
"""


async def hand_over(stack, *pairs):
    stack.commit({"committed": "old\n", "kept": "kept\n"})
    await stack.start()
    clients = {
        giver: stack.submit(
            RUN_FILE.replace("GIVER", giver).replace("TAKER", taker),
            *("--secret", "TOKEN"),
            env={"TOKEN": "hunter2-hunter2"},
            name=f"{giver}.yml",
        )
        for giver, taker in pairs
    }
    for giver, client in clients.items():
        assert (await client.ended()).code == 0, client.output
        assert client.log("test") == LOG
        assert client.jobs["test"]["tests"]["total"] == 1  # a download that counted would be a broken report
        assert client.result["outputs"] == {"build": {"text": '$(id) "$HOME"\nsecond'}}
        assert "binary holds a secret" in client.jobs["corrupt"]["reason"]
        assert "> ### Built with ***" in (await stack.completed(f"runferry / {giver} / build")).summary
    await stack.let_objects_go()
    await stop(stack.daemon)


@pytest.mark.slow
async def test_on_a_local_target(stack):
    await hand_over(stack, ("local", "local"))


@pytest.mark.slow
async def test_a_job_that_continues_in_a_folder_does_not_change_what_is_downloaded_from_it(stack):
    run_file = """
    jobs:
      build: {run: echo built >app, artifacts: app}
      strip: {workspace: build, run: echo stripped | tee -a app >symbols, artifacts: symbols}
      sign: {workspace: strip, run: echo signed | tee -a app >>symbols}
      test: {needs: [build, strip, sign], download: [build, strip], run: cat app symbols}
    """
    client = await stack.run(run_file)
    assert client.log("test") == "built\nstripped\n", client.output


@pytest.mark.kubernetes
@pytest.mark.slurm
async def test_from_slurm_to_kubernetes_and_back(k8s, cluster_folder, stack):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1}, eks=k8s.settings())
    await hand_over(stack, ("dgx", "eks"), ("eks", "dgx"))


PIPELINE = """
    vars: {FULL: "false"}
    defaults: {target: dgx, timeout-minutes: 30, env: {CCACHE_DIR: "${{ job.cache }}/ccache"}}
    jobs:
      build:
        lock: build-cache
        run: |
          make
          echo "version=$(git describe)" >>"$GITHUB_OUTPUT"
          echo "### Built $(du -h app)" >>"$GITHUB_STEP_SUMMARY"
        artifacts: [app, "lib/**", "!lib/**/*.o"]
      mpi:
        needs: build
        download: build
        env: {VERSION: "${{ needs.build.outputs.version }}"}
        nodes: 2
        launch: once
        run: srun ./app
      long:
        if: ${{ vars.FULL }}
        run: ./soak.sh
"""
SOURCES = {
    "Makefile": "all:\n\tsh build.sh\n",
    "build.sh": 'set -e; mkdir -p "$CCACHE_DIR" lib; touch lib/a.o lib/a.so; cp app.sh app; chmod +x app\n',
    "app.sh": '#!/bin/sh\necho "node $SLURM_NODEID, version ${VERSION+set}," lib/*\n',
}


@pytest.mark.kubernetes
@pytest.mark.slurm
async def test_a_pipeline_with_a_cache_and_mpi_on_slurm_on_kubernetes_and_on_both(k8s, cluster_folder, stack):
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    place = {"hostPath": {"path": f"/tmp/{k8s.namespace}", "type": "DirectoryOrCreate"}}
    volume = {"metadata": {"name": k8s.namespace}, "spec": size | place | {"capacity": {"storage": "1Gi"}}}
    wanted = {"volumeName": k8s.namespace, "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"metadata": {"name": "caches"}, "spec": size | wanted}
    await k8s.api.call("POST", f"/api/v1/namespaces/{k8s.namespace}/persistentvolumeclaims", claim)
    stack.use(
        dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1},
        eks=k8s.settings(cache_claim="caches"),
    )
    stack.commit(SOURCES)
    without_make = PIPELINE.replace("make\n", "sh build.sh\n")  # the lab's image has neither make nor git
    files = {
        "slurm": PIPELINE,
        "kubernetes": re.sub(r"(?s)  mpi:.*?  long:", "  long:", without_make.replace("dgx", "eks")),
        "both": without_make.replace("lock: build-cache", "target: eks"),
    }
    await k8s.api.call("POST", "/api/v1/persistentvolumes", volume)
    try:
        await stack.start()
        clients = {name: stack.submit(text, name=f"{name}.yml") for name, text in files.items()}
        for name, client in clients.items():
            assert (await client.ended()).code == 0, client.output
            assert (client.jobs["long"]["conclusion"], list(client.jobs["build"]["outputs"])) == (
                "skipped",
                ["version"],
            )
            assert "> ### Built " in (await stack.completed(f"runferry / {name} / build")).summary
            if name != "kubernetes":
                assert sorted(client.log("mpi").splitlines()) == [
                    f"node {n}, version set, lib/a.so" for n in (0, 1)
                ]
        await stop(stack.daemon)
    finally:
        await k8s.api.call("DELETE", f"/api/v1/persistentvolumes/{k8s.namespace}")
