"""Rules choose a request's policy, and an untrusted request gets and leaves nothing."""

import pytest

from runferry.followup.conditions import is_official
from runferry.model.data.origin import TRUSTED_SCOPE
from runferry.model.rules.caches import cache_name
from runferry.trust.policy import Refusal
from runferry.trust.secrets import job_secrets
from tests.support.forks import open_fork_pull
from tests.support.posting import submission

STEPS = {
    "vars": {"IMAGE": "ghcr.io/acme/jax:nightly-1"},
    "badge": {"label": "ci"},
    "publish": {"files": "*.txt", "to": "tb", "folder": "a"},
    "on-success": {"promote": {"image": "IMAGE", "tags": ["verified"]}},
    "on-failure": {"issue": {"title": "Failed"}, "bisect": {"image": "IMAGE", "good": "a", "tags": "n-*"}},
}
GRANTS = {"badges": True, "issues": True, "bisect": True, "publish": ["tb"], "promote": ["ghcr.io/acme/*"]}
ALL_FOLLOWUPS = {"badge", "publish", "promote", "issue", "bisect"}
DEPENDABOT = {"when": {"actors": ["Dependabot[bot]"]}, "trusted": False, "targets": ["quarantine"]}


@pytest.fixture
def admit(gate, github):
    def admit(job=None, top=None, **run):
        return gate.admit(gate.posted(github.start_job(**run), submission(github, job, top=top)))

    return admit


async def test_the_first_rule_that_matches_overrides_only_its_keys(admit, gate):
    gate.policy = {
        "max_gpus": 1,
        "max_nodes": 3,
        "rules": [
            {"when": {"refs": ["main"], "events": ["schedule"]}, "max_gpus": 64},
            {"when": {"workflows": ["perf.yml"], "fork": False}, "max_gpus": 16},
            {"when": {"actors": ["ADA"]}, "max_gpus": 8},
            {"when": {"refs": ["refs/tags/v*", "release/*"]}, "max_gpus": 4},
        ],
    }
    for run, gpus in [
        ({"event": "schedule", "actor": "ada"}, 64),
        ({"event": "schedule", "ref": "topic"}, 1),
        ({"event": "schedule", "ref": "refs/tags/main"}, 1),
        ({"workflow": ".github/workflows/perf.yml", "actor": "ada"}, 16),
        ({"actor": "ada"}, 8),
        ({"ref": "release/1"}, 4),
        ({"ref": "refs/tags/v1"}, 4),
        ({}, 1),
    ]:
        origin = (await admit({"gpus-per-node": gpus}, **run)).origin
        assert (origin.trust_scope, gate.config().policy(origin).max_nodes) == (TRUSTED_SCOPE, 3)
        with pytest.raises(Refusal, match=f"over the limit of {gpus},"):
            await admit({"gpus-per-node": gpus + 1}, **run)


async def test_a_rule_can_admit_a_persons_request(gate):
    gate.github.repo.commit({"a": "1"}, branch="topic")
    on_main, on_topic = gate.posted_by_person("main"), gate.posted_by_person("topic")
    gate.policy = {"rules": [{"when": {"refs": ["topic"]}, "events": ["manual"]}]}
    assert await gate.admit(on_topic)
    with pytest.raises(Refusal, match="events: a person's request"):
        await gate.admit(on_main)


async def test_a_step_that_only_another_rule_grants_is_skipped(admit, gate):
    gate.policy = {"rules": [{"when": {"refs": ["main"]}, **GRANTS}]}
    on_main, on_topic = await admit(top=STEPS), await admit(top=STEPS, ref="topic")
    assert not on_main.followups and all(getattr(on_main.intent.settings, name) for name in ALL_FOLLOWUPS)
    assert not any(getattr(on_topic.intent.settings, name) for name in ALL_FOLLOWUPS)
    assert {
        name for name, followup in on_topic.followups.items() if followup.status == "skipped"
    } == ALL_FOLLOWUPS
    assert "grants `promote` only to other runs" in on_topic.followups["promote"].summary


async def test_an_untrusted_request_gets_no_grant_even_on_main(admit, gate, tmp_path):
    (tmp_path / "value").write_text("value")
    login = {"username": "op", "password_file": tmp_path / "value"}
    gate.sections = {"secrets": {"TOKEN": {"file": tmp_path / "value"}}, "registries": {"nvcr.io": login}}
    quarantine = gate.config().targets["quarantine"].model_copy(update={"registries": ("nvcr.io",)})
    gate.sections["targets"] = gate.config().targets | {"quarantine": quarantine}
    private = {"secrets": ["TOKEN"], "submodules": ["sandbox/private"], "s3_prefixes": ["s3://results"]}
    gate.policy = GRANTS | private | {"rules": [DEPENDABOT | {"secrets": ["TOKEN"]}]}

    request = await admit(top=STEPS, actor="dependabot[bot]")
    assert (request.origin.trusted, request.origin.trust_scope) == (False, "ref:refs/heads/main")
    assert {
        name for name, followup in request.followups.items() if "untrusted" in followup.summary
    } == ALL_FOLLOWUPS
    assert not is_official(request)
    assert job_secrets(gate.config(), request, request.jobs[0], request.jobs[0].target).logins == []
    policy = gate.config().policy(request.origin)
    assert not any(getattr(policy, key) for key in (*GRANTS, *private))
    with pytest.raises(Refusal, match="TOKEN is not given to an untrusted request"):
        await admit({"secrets": ["TOKEN"]}, actor="dependabot[bot]")
    assert await admit({"secrets": ["TOKEN"]})

    gate.policy["rules"] = [DEPENDABOT | {"submodules": ["sandbox/other"]}]
    assert gate.config().policy(request.origin).submodules == ("sandbox/other",)
    gate.policy["rules"] = []  # a reload does not make it trusted
    assert not any(getattr(gate.config().policy(request.origin), key) for key in (*GRANTS, *private))


async def test_an_untrusted_request_is_refused_where_jobs_run_as_the_daemons_user(admit, gate):
    gate.policy = {"rules": [DEPENDABOT | {"targets": ["dgx"]}]}
    with pytest.raises(Refusal, match="trusted: an untrusted request may not use dgx"):
        await admit(actor="dependabot[bot]")


async def test_whatever_a_fork_caused_is_untrusted(admit, gate, github):
    gate.policy = {"events": ["pull_request_target"], "forks": True, **GRANTS}
    run = {"event": "pull_request_target", "pull": open_fork_pull(github)}
    with pytest.raises(Refusal, match="trusted: an untrusted request may not use dgx"):
        await admit(**run)
    gate.policy["rules"] = [{"when": {"fork": True}, "trusted": True, "targets": ["quarantine"]}]
    request = await admit(top=STEPS, **run)
    assert (request.origin.trusted, set(request.followups)) == (False, ALL_FOLLOWUPS)
    assert request.origin.cache_scope == request.origin.trust_scope != TRUSTED_SCOPE


@pytest.mark.parametrize(
    ("rule", "applies"),
    [
        ({"when": {"refs": ["main"]}}, False),
        ({"when": {"refs": ["main"], "events": ["push", "manual"]}}, True),
        ({"when": {"refs": ["main"]}, "events": ["manual"]}, True),
        ({"when": {"actors": ["ada"]}}, True),
        (DEPENDABOT | {"when": {"refs": ["main"]}}, True),  # or a person would make a fork's code trusted
    ],
)
async def test_a_rule_for_a_ref_grants_a_person_nothing_unasked(gate, rule, applies):
    deployment = gate.posted_by_person("main")
    gate.policy["rules"] = [rule | {"max_gpus": 64}]
    origin = (await gate.admit(deployment)).origin
    assert (gate.config().policy(origin).max_gpus == 64) == applies


async def test_only_the_default_branchs_own_runs_get_its_cache(admit, gate, github):
    by_person = await gate.admit(gate.posted_by_person("main"))
    gate.policy = {
        "events": ["push", "schedule", "pull_request", "pull_request_target"],
        "rules": [DEPENDABOT],
    }
    pull = github.open_pull(changes={"a": "1"})
    others = [{"ref": "topic"}, {"ref": "refs/tags/main"}, {"pull": pull}, {"actor": "dependabot[bot]"}]
    others.append({"event": "pull_request_target", "pull": pull})

    async def caches(*runs):
        return {cache_name("dgx", (await admit(**run)).origin) for run in runs}

    [own] = await caches({}, {"event": "schedule"})
    assert own not in {cache_name("dgx", by_person.origin), *await caches(*others)}


async def test_qos_exclusive_and_a_job_that_alone_is_over_the_total(admit, gate):
    gate.policy = {"qos": ["ci"], "exclusive": False, "max_total_gpus": 8}
    assert await admit({"gpus-per-node": 8, "slurm": {"qos": "ci"}})
    for job, message in [
        ({}, "qos: job test .* must name its QOS. Allowed: ci"),
        ({"slurm": {"q": "urgent"}}, "qos: urgent is not allowed"),
        (
            {"gpus-per-node": 1, "slurm": {"qos": "ci", "exclusive": True}},
            "exclusive: job test .* --exclusive",
        ),
        ({"slurm": {"qos": "ci", "exclusive": "user"}}, "exclusive: "),
        (
            {"nodes": 2, "gpus-per-node": 8, "slurm": {"qos": "ci"}},
            "max_total_gpus: 16 GPUs is over the limit of 8",
        ),
    ]:
        with pytest.raises(Refusal, match=message):
            await admit(job)
