"""The two manifest examples, through the real client and daemon, on the lab's Kubernetes, registry and S3."""

import json

import pytest

from runferry.model.common.yaml import read_documents, to_data
from tests.support.kubernetes import IMAGE, LAB, item, only_the_lab
from tests.support.lab import ROOT
from tests.support.stack import stop
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.s3, only_the_lab]

# `aws s3 cp --recursive FOLDER s3://PREFIX`, for busybox and a bucket that anyone may write to.
AWS = r"""#!/bin/sh
for file in "$4"/*; do
    {
        printf 'PUT /%s HTTP/1.0\r\nHost: s3\r\nContent-Length: %s\r\n\r\n' "${5#s3://}${file##*/}" "$(wc -c <"$file")"
        cat "$file"
        until [ -s /tmp/answer ]; do sleep 0.1; done
    } | nc ADDRESS >/tmp/answer
    grep -q ' 200 ' /tmp/answer && rm /tmp/answer && echo "upload: $file" || exit 1
done
"""
UPLOADER = {
    "volumes": [{"name": "aws", "configMap": {"name": "aws", "defaultMode": 0o755}}],
    "containers": [
        {
            "name": "upload",
            "image": IMAGE,
            "env": [{"name": "PATH", "value": "/bin:/aws"}],
            "volumeMounts": [{"name": "aws", "mountPath": "/aws"}],
        }
    ],
}


@pytest.fixture
async def submit(k8s, stack, bucket):
    """Submits an example as it is, but for the uploader's image and the registry."""
    address = LAB["K8S_LAB_S3_URL_IN_PODS"].removeprefix("http://").replace(":", " ")
    await k8s.lend(item("ConfigMap", "aws", data={"aws": AWS.replace("ADDRESS", address)}))
    anyone = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:PutObject",
        "Resource": f"arn:aws:s3:::{bucket.name}/*",
    }
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone]})
    )
    bucket.serve(stack)
    stack.policy["s3_prefixes"] = [f"s3://{bucket.name}/"]
    stack.use(eks=k8s.settings(allow=["config-map:aws"], queue="p5-queue"))
    await stack.start()

    def submit(name, main, changes=None):
        paths = (path for path in (ROOT / "examples" / name).rglob("*") if path.is_file())
        files = {str(path.relative_to(ROOT)): path.read_text() for path in paths} | (changes or {})
        run_file = to_data(*read_documents(files[f"examples/{name}/runferry.yml"], name))
        [job] = run_file["jobs"].values()
        job["credentials"] |= {"registry": LAB["K8S_LAB_REGISTRY"], "username": LAB["K8S_LAB_REGISTRY_USER"]}
        job["kubernetes"] = UPLOADER | {
            "containers": [*UPLOADER["containers"], {"name": main, "imagePullPolicy": "Always"}]
        }
        flags = [
            "--var",
            f"IMAGE={LAB['K8S_LAB_PRIVATE_IMAGE']}",
            "--var",
            f"BUCKET={bucket.name}",
            "--secret",
            "GHCR_TOKEN",
        ]
        return stack.submit(
            json.dumps(run_file), *flags, files=files, env={"GHCR_TOKEN": LAB["K8S_LAB_REGISTRY_PASSWORD"]}
        )

    yield submit
    await until(lambda: k8s.has_no("Job"))
    await stack.let_objects_go()
    await stop(stack.daemon)


async def waiting_jobs(k8s, count):
    async def listed():
        jobs = await k8s.list("Job")
        return len(jobs) == count and jobs

    return await until(listed)


async def admit(k8s, jobs):
    """As Kueue would."""
    for job in jobs:
        await k8s.patch("Job", job["metadata"]["name"], {"spec": {"suspend": False}})


async def test_maxtext(submit, stack, k8s, bucket):
    client = submit("maxtext", "train")
    [job] = await waiting_jobs(k8s, 1)
    await stack.shown("runferry / maxtext / maxtext", "p5")
    [secret] = await k8s.list("Secret")
    assert (secret["type"], secret["metadata"]["ownerReferences"][0]["uid"]) == (
        "kubernetes.io/dockerconfigjson",
        job["metadata"]["uid"],
    )
    assert job["spec"]["template"]["spec"]["imagePullSecrets"] == [{"name": secret["metadata"]["name"]}]
    assert LAB["K8S_LAB_REGISTRY_PASSWORD"] not in json.dumps(job)
    await admit(k8s, [job])

    assert (await client.ended()).code == 0, client.output
    assert client.jobs["maxtext"]["native_id"] == f"Job/{job['metadata']['name']}"
    lines = [(line[1], line.partition("/")[2]) for line in client.log("maxtext").splitlines()]
    assert sorted(lines) == [
        ("0", "train] node 0 finished 20 steps"),
        ("0", "upload] upload: /results/node-0.log"),
        ("1", "train] node 1 finished 20 steps"),
        ("1", "train] welcome from node 0"),
        ("1", "upload] upload: /results/node-1.log"),
    ]
    report = bucket.client.get_object(Bucket=bucket.name, Key=f"{job['metadata']['name']}/node-1.log")
    assert report["Body"].read() == b"node 1 finished 20 steps\n"
    assert not list(client.out.rglob("node-*.log"))
    assert stack.check("runferry: maxtext").conclusion == "success"


async def test_maxtext_says_why_it_failed(submit, stack, k8s):
    path = "examples/maxtext/job.yml"
    broken = (
        (ROOT / path)
        .read_text()
        .replace('echo "node $node finished', '[ $node = 0 ] || exit 9; echo "node $node finished')
    )
    client = submit("maxtext", "train", {path: broken})
    await admit(k8s, await waiting_jobs(k8s, 1))
    assert (await client.ended()).code == 1, client.output
    assert (client.jobs["maxtext"]["cause"], client.jobs["maxtext"]["exitcode"]) == ("job", 9)
    assert "train: exit code 9" in stack.check("runferry / maxtext / maxtext").summary


async def test_transformer_engine(submit, k8s):
    client = submit("transformer-engine", "tests")
    jobs = await waiting_jobs(k8s, 4)
    limits = [job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] for job in jobs]
    assert sorted(limit["nvidia.com/gpu"] for limit in limits) == ["2", "4", "8", "8"]
    assert "te-8-unittest" in [job["metadata"]["name"] for job in jobs]
    await admit(k8s, jobs)

    assert (await client.ended()).code == 0, client.output
    passed = {job["slug"]: job["tests"]["passed"] for job in client.jobs.values()}
    assert passed == {"te-2-multigpu": 2, "te-4-multigpu": 4, "te-8-multigpu": 8, "te-8-unittest": 3}
    folder = client.out / "te-8-unittest"
    sitrep, badge = (json.loads((folder / name).read_text()) for name in ("sitrep.json", "badge.json"))
    assert (sitrep["summary"], sitrep["total_tests"]) == ("All tests: 3. Passed: 3. Failed: 0.", "3")
    assert (badge["schemaVersion"], badge["message"], badge["color"]) == (
        1,
        "Passed 3 out of 3.",
        "brightgreen",
    )
    assert (folder / "artifacts/tests.log").read_text().count("PASSED") == 3
    assert json.loads((client.out / "sitrep.json").read_text())["passed_tests"] == "17"
    assert json.loads((client.out / "badge.json").read_text())["label"] == "TransformerEngine EKS Unit"


async def test_a_failed_test_is_red_whatever_the_exit_code_and_stops_the_rest(submit, k8s):
    path = "examples/transformer-engine/scripts/unittest.sh"
    failing = (
        ROOT / path
    ).read_text() + "echo 'FAILED opt/transformer-engine/test_layers.py::test_fp8' >>/results/tests.log\n"
    client = submit("transformer-engine", "tests", {path: failing})
    await admit(k8s, [job for job in await waiting_jobs(k8s, 4) if "unittest" in job["metadata"]["name"]])

    assert (await client.ended()).code == 1, client.output
    conclusions = [(job["conclusion"], job["exitcode"]) for job in client.jobs.values()]
    assert conclusions == [*[("cancelled", None)] * 3, ("failure", 0)]
    badge = json.loads((client.out / "te-8-unittest/badge.json").read_text())
    assert (badge["message"], badge["color"]) == ("Passed 3 out of 4.", "red")
