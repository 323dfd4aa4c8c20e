"""Outputs and files from job to job on real targets, and between them, with no storage."""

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
    await stop(stack.daemon)


@pytest.mark.slow
async def test_on_a_local_target(stack):
    await hand_over(stack, ("local", "local"))


@pytest.mark.kubernetes
@pytest.mark.slurm
async def test_from_slurm_to_kubernetes_and_back(k8s, cluster_folder, stack):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1}, eks=k8s.settings())
    await hand_over(stack, ("dgx", "eks"), ("eks", "dgx"))
