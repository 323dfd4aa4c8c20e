"""Who did what: on the cluster's own objects, and in `status --usage`."""

import csv
import io
import json

import pytest

from runferry.model.data.state import Demand
from runferry.operator import status, status_view
from runferry.operator.status import Grouping, as_csv
from runferry.targets.slurm.sbatch.submission import _comment
from tests.support.kubernetes import FOREVER, container, item, job, template
from tests.support.replies import a_job, a_request
from tests.support.slurm import slurm
from tests.support.waiting import until

SCRIPT = """#!/bin/bash
#SBATCH --comment="it's mine"
echo "$SLURM_JOB_NAME"
"""


@pytest.mark.slurm
async def test_a_slurm_job_has_the_prefix_and_says_who_asked(stack, cluster_folder):
    stack.use(
        dgx={
            "kind": "slurm",
            "workspace": str(cluster_folder),
            "job_name_prefix": "ml-ci.",
            "poll_seconds": 1,
        }
    )
    run_file = "jobs: {own: {script: job.sub}, plain: {run: sleep 600}}"
    client = stack.submit(run_file, files={"job.sub": SCRIPT})
    await stack.start()
    await until(lambda: stack.events("job.finished") and len(stack.events("job.submitted")) == 2, seconds=300)
    ids = ",".join(each["native_id"] for each in stack.events("job.submitted"))
    rows = [
        line.split("|") for line in slurm("squeue", "-h", "-t", "all", "-j", ids, "-o", "%j|%k").splitlines()
    ]
    assert (await stack.operate("cancel", "plain", "--wait")).code == 0

    [admitted] = stack.events("request.admitted")
    ours = "runferry repository=sandbox/repo actor={actor} ref={ref} run={run}".format(**admitted)
    assert sorted(comment for _, comment in rows) == [f"it's mine; {ours}", ours]
    assert all(name.startswith("ml-ci.rf-") for name, _ in rows)
    await client.ended()
    assert [each["state"] for each in client.jobs.values()] == ["COMPLETED", "CANCELLED"]
    assert client.log("own") == "job.sub\n"


def test_a_long_comment_leaves_room_for_ours():
    comment = _comment("é" * 600, {"actor": "ada"})

    assert comment.endswith("é...; runferry actor=ada") and 1020 < len(comment.encode()) <= 1024


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("flags", "words"), [("job_comment,job_env", "and stores"), ("(null)", "does not store")]
)
async def test_doctor_says_whether_accounting_stores_comments(slurm_here, shims, flags, words):
    shims.put("scontrol", f""""$REAL" "$@" | sed -E 's/^(AccountingStoreFlags *=).*/\\1 {flags}/'""")
    shims.put("srun", "exit 1")

    [found] = [each for each in await slurm_here.target.diagnose() if each.subject == "accounting"]

    assert found.status == "ok" and words in found.detail


@pytest.mark.kubernetes
async def test_every_kubernetes_object_says_who_asked(k8s, stack):
    stack.use(eks=k8s.settings())
    objects = [job(template(container(FOREVER))), item("ConfigMap", "settings", data={"a": "b"})]
    manifest = "\n---\n".join(map(json.dumps, objects))
    client = stack.submit("jobs: {a: {manifest: job.yml}}", files={"job.yml": manifest})
    await stack.start()
    await until(lambda: k8s.list("Pod"))

    [admitted] = stack.events("request.admitted")
    expected = {f"runferry/{key}": str(admitted[key]) for key in ("repository", "actor", "ref", "run")}
    for kind in ("Job", "Pod", "ConfigMap"):
        made = [each for each in await k8s.list(kind) if each["metadata"]["name"] != "kube-root-ca.crt"]
        assert made and all(expected.items() <= each["metadata"]["annotations"].items() for each in made)
    await stack.operate("cancel", "a", "--wait")
    await client.ended()
    await k8s.api.call("DELETE", f"/apis/coordination.k8s.io/v1/namespaces/{k8s.namespace}/leases")


def using(repository, actor, gpu_hours):
    ended = a_job("a", "success", demand=Demand(nodes=1, gpus=1))
    ended.attempts[0].ended_at = ended.attempts[0].started_at + gpu_hours * 3600
    request = a_request([ended], "success")
    where = request.origin.repository.model_copy(update={"name": repository})
    origin = request.origin.model_copy(update={"repository": where, "actor": actor})
    request.intent = request.intent.model_copy(update={"origin": origin})
    return request


@pytest.mark.parametrize(
    ("by", "totals"),
    [(Grouping.REPOSITORY, [("a/y", 2, 4), ("a/x", 1, 3)]), (Grouping.ACTOR, [("ada", 2, 5), ("007", 1, 2)])],
)
def test_usage_adds_up_by_repository_or_actor(by, totals):
    usage = status.usage(
        [using("a/x", "ada", 3), using("a/y", "007", 2), using("a/y", "ada", 2)], 0, 10**6, by
    )

    assert [(each[by], each["jobs"], each["gpu_hours"]) for each in usage["usage"]] == totals
    table = list(status_view.usage(usage))[1]
    assert [str(column.header) for column in table.columns][:2] == [by.upper(), "JOBS"]


def test_names_stay_text_in_csv():
    names = ["=SUM(A1)", "-x", "007", 'a,"b"\nc', "dependabot[bot]"]
    text = as_csv(status.usage([using("a/x", name, 1 / 3) for name in names], 0, 10**6))

    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["actor"] for row in rows] == ["'=SUM(A1)", "'-x", "'007", *names[3:]]
    assert (rows[0]["repository"], rows[0]["gpu_hours"]) == ("a/x", "0.3333")


async def test_the_command_prints_csv(operate):
    ended = await operate("status", "--usage", "--by", "actor", "--csv")

    assert (ended.code, next(csv.reader([ended.stdout]))[:2]) == (0, ["actor", "jobs"])
