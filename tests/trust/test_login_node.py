"""Where `login-node` is allowed, and which keys go with it."""

import json

import pytest

from runferry.errors import InputError
from runferry.model.config.policy import Policy, RepoConfig
from runferry.model.config.sections import Config
from runferry.model.data.origin import github_context
from runferry.model.runfile.files import draft_submission
from runferry.model.runfile.plan import make_plan
from runferry.trust.policy import check_job

TARGETS = {
    "slurm": {"kind": "slurm", "workspace": "/ci", "defaults": {"gpus-per-node": 8}},
    "local": {"kind": "local"},
    "pods": {"kind": "kubernetes", "namespace": "ci", "default_image": "debian"},
}
CONFIG = Config(state_dir="/state", github={"app_id": 1, "private_key_file": "/key"}, targets=TARGETS)
GRANTED = {"targets": ["slurm"], "login_node": True, "partitions": ["batch"], "max_gpus": 0}


def job(defaults=None, **keys):
    text = json.dumps({"defaults": defaults or {}, "jobs": {"a": {"run": "true", "login-node": True} | keys}})
    return make_plan(draft_submission("ci.yml", {"ci.yml": text}, {}, ()), github_context({})).jobs[0]


def test_the_policy_must_grant_it_and_never_does_for_an_untrusted_request():
    _, demand = check_job(CONFIG, Policy(**GRANTED), job(target="slurm"))
    assert (demand.nodes, demand.gpus) == (0, 0)
    untrusted = RepoConfig(**GRANTED).policy_under(None, may_be_trusted=False)
    for policy in (Policy(targets=["slurm"]), untrusted):
        with pytest.raises(InputError, match=r"^login_node: `login-node` is not granted"):
            check_job(CONFIG, policy, job(target="slurm"))


def test_it_is_an_ordinary_job_on_a_local_target_and_kubernetes_refuses_it():
    assert check_job(CONFIG, Policy(targets=["local"]), job(target="local"))[1].nodes == 1
    with pytest.raises(InputError, match="needs a Slurm target"):
        check_job(CONFIG, Policy(**GRANTED), job(target="pods"))


def test_it_takes_no_size_image_or_allocation():
    defaults = {"gpus-per-node": 8, "image": "debian", "slurm": {"partition": "batch"}}
    spec = job(defaults | {"allocation": "gpu", "target": "slurm"})
    assert (spec.gpus_per_node, spec.image, spec.slurm, spec.allocation) == (None, None, {}, None)
    assert spec.target == "slurm"
    assert job(defaults, **{"login-node": False, "nodes": 2}).gpus_per_node == 8
    with pytest.raises(InputError, match="'nodes' has no effect beside 'login-node'"):
        job(nodes=2)
