"""What `doctor` says of a policy that is valid but gives much away."""

import pytest

from runferry.model.config.sections import Config
from runferry.operator.doctor.policy import diagnose

TARGETS = {
    "here": {"kind": "local"},
    "dgx": {"kind": "slurm", "workspace": "/a", "ssh": "jobs@login1"},
    "dgx2": {"kind": "slurm", "workspace": "/b", "ssh": "jobs@login2"},
    "quarantine": {"kind": "slurm", "workspace": "/c", "ssh": "strangers@login1"},
    "eks": {"kind": "kubernetes", "namespace": "ci"},
}
GRANTS = {"secrets": ["TOKEN"], "promote": ["ghcr.io/acme/jax"]}
BOTH = "nobody has reviewed gets `promote` and `secrets`"


def rule(when, **keys):
    return {"rules": [{"when": when, **keys}]}


@pytest.mark.parametrize(
    ("section", "warning"),
    [
        ({}, None),
        (GRANTS, BOTH),
        (GRANTS | {"refs": ["*"], "actors": ["ada"]}, BOTH),
        (GRANTS | {"refs": ["main", "refs/pull/*"]}, "nobody has reviewed gets `secrets`"),
        (GRANTS | {"refs": ["main", "release/*"]}, None),
        (rule({"refs": ["main"]}, **GRANTS), None),
        (rule({"events": ["schedule"]}, **GRANTS), None),
        (rule({"workflows": ["nightly.yml"]}, **GRANTS), BOTH),
        (rule({"fork": True}, targets=["quarantine"]), None),
        (rule({"fork": True}, targets=["quarantine"], secrets=["TOKEN"]), "Rule 1 of a/b is for untrusted"),
        (rule({"fork": True}, targets=["here"]), "may not use here, whose jobs can reach the daemon's keys"),
        ({"forks": True, "targets": ["dgx"]}, "may not use dgx"),
        ({"forks": True} | rule({"fork": True}, targets=["quarantine"]), None),
        (
            rule({"fork": True}, targets=["dgx2"]),
            "may not use dgx2, since trusted jobs on dgx have the Unix user jobs too",
        ),
        (
            rule({"actors": ["bot"]}, trusted=False, targets=["eks"]),
            "trusted jobs on eks have the namespace ci too",
        ),
    ],
)
def test_a_policy_gets_its_warning_or_none(section, warning):
    github = {"app_id": 1, "private_key_file": "app.pem"}
    repos = {"a/b": {"targets": ["dgx", "eks"]} | section}
    found = list(diagnose(Config(state_dir="state", github=github, repos=repos, targets=TARGETS)))
    assert [warning in each.detail and bool(each.fix) for each in found] == ([True] if warning else [])
