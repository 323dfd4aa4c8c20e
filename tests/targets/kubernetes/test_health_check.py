"""What a `run` job's pod gets for the health check and for avoided nodes."""

import pytest
from pydantic import ValidationError

from runferry.errors import InputError
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.plan import JobSpec, RunBody
from runferry.targets.interface import Launch
from runferry.targets.kubernetes.rendering.render import render

CHECKED = {"kind": "kubernetes", "namespace": "ci", "health_check": ["nvidia-smi"], "helper_image": "ours"}


def pod_of(avoid=(), **keys):
    spec = JobSpec(
        id="a-1",
        key="a",
        name="a",
        slug="a",
        where="ci.yml:2",
        body=RunBody(text="true"),
        image="theirs",
        **keys,
    )
    launch = Launch("request", spec, "rf-0123abcd-a-1-1", secrets={"TOKEN": "x"}, avoid=avoid)
    return render(KubernetesConfig(**CHECKED), launch).workload["spec"]["template"]["spec"]


def test_the_check_has_the_operators_image_and_the_jobs_gpus_but_not_its_variables():
    before = pod_of(gpus_per_node=2, env={"PATH": "/fake"})["initContainers"][0]
    assert (before["name"], before["image"], before["env"]) == ("runferry-health", "ours", [])
    assert before["resources"]["limits"] == {"nvidia.com/gpu": "2"}


def test_a_job_can_neither_replace_nor_reach_into_the_check():
    with pytest.raises(InputError, match="may not name the container runferry-health,"):
        pod_of(kubernetes={"initContainers": [{"name": "runferry-health", "image": "theirs"}]})
    assert [each["name"] for each in pod_of(kubernetes={"shareProcessNamespace": True})["containers"]] == [
        "job"
    ]
    with pytest.raises(ValidationError, match="needs helper_image"):
        KubernetesConfig(**CHECKED | {"helper_image": None})


def test_avoided_nodes_are_a_preference():
    [(kind, [term])] = pod_of(avoid=[("a", "b")])["affinity"]["nodeAffinity"].items()
    assert kind == "preferredDuringSchedulingIgnoredDuringExecution"
    fields = term["preference"]["matchFields"]
    assert [(each["operator"], each["values"]) for each in fields] == [("NotIn", ["a"]), ("NotIn", ["b"])]
