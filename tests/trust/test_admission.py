"""What admission makes of requests that it accepts, and how it meets a GitHub that fails."""

import asyncio

import pytest
from structlog.testing import CapturingLogger

from runferry.errors import InputError, UnavailableError
from runferry.model.config.sections import GitHubConfig
from runferry.model.protocol.sealing import PrivateKey, seal_secrets
from runferry.sandbox.world import generate_key
from runferry.targets.interface import Login
from runferry.trust.oidc import issuer_of
from runferry.trust.planning import check_again
from runferry.trust.policy import Refusal
from runferry.trust.secrets import job_secrets, known_secrets
from tests.support.posting import submission

PROMOTING = {
    "vars": {"IMAGE": "ghcr.io/acme/jax:nightly-1"},
    "on-success": {"promote": {"image": "IMAGE", "tags": ["verified"]}},
}
PINNED = "ghcr.io/acme/jax@sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("api_url", "issuer"),
    [
        ("https://api.github.com/", "https://token.actions.githubusercontent.com"),
        ("https://api.acme.ghe.com", "https://token.actions.acme.ghe.com"),
        ("https://ghe.example.org:8443/api/v3", "https://ghe.example.org:8443/_services/token"),
    ],
)
def test_the_issuer_follows_from_the_api(api_url, issuer):
    assert issuer_of(GitHubConfig(app_id=1, private_key_file="app.pem", api_url=api_url)) == issuer


async def test_the_origin_is_the_tokens(gate, github):
    job = github.start_job(ref="release/1", actor="ada")
    request = await gate.admit(gate.posted(job))
    origin = request.origin
    assert (origin.sha, origin.head_sha, origin.branch) == (job.run.sha, job.run.sha, "release/1")
    assert (origin.event, origin.actor, origin.run_id, origin.workflow_job_id) == (
        "push",
        "ada",
        job.run.id,
        job.id,
    )
    assert (request.intent.check_name, request.jobs[0].target) == ("runferry: ci", "dgx")


async def test_pushes_cost_one_fetch_of_the_keys_and_no_other_call(gate, github):
    await asyncio.gather(*(gate.admit(gate.posted()) for _ in range(5)))
    routes = [exchange.route for exchange in github.requests() if exchange.route != "create_deployment"]
    assert routes == ["get_oidc_configuration", "get_oidc_keys"]


async def test_checks_go_on_the_head_that_the_run_tested_though_the_pull_request_moved(gate, github):
    pull = github.open_pull(changes={"a": "1"})
    head, merge, deployment = pull.head_sha, pull.merge_sha, gate.posted(github.start_job(pull=pull))
    pull.push({"a": "2"})
    origin = (await gate.admit(deployment)).origin
    assert (origin.sha, origin.head_sha, origin.pull_request) == (merge, head, pull.number)


async def test_a_run_of_the_base_branch_never_marks_a_pull_requests_head(gate, github):
    gate.policy = {
        "events": ["pull_request_target"],
        "forks": True,
        "targets": ["quarantine"],
        "trusted": False,
    }
    job = github.start_job(event="pull_request_target", pull=github.open_pull(changes={"a": "1"}, fork=True))
    origin = (await gate.admit(gate.posted(job))).origin
    assert (origin.head_sha, origin.fork) == (github.repo.sha, True)


async def test_a_listed_workflow_may_follow_a_nightly(gate, github):
    gate.policy = {"workflow_run": ["perf.yml"], "refs": ["main"]}
    nightly = github.start_job(event="schedule").run
    job = github.start_job(triggered_by=nightly, workflow=".github/workflows/perf.yml")
    request = await gate.admit(gate.posted(job, submission(github, triggering_run_id=nightly.id)))
    assert (request.origin.event, request.origin.fork) == ("workflow_run", False)


async def test_a_token_is_judged_when_it_was_posted(gate, github):
    deployment = gate.posted(request=submission(github, accept_by=github.now() + 7200))
    gate.later = 7230  # past the token's end, and past accept-by within the skew
    assert await gate.admit(deployment)


async def test_made_up_key_ids_are_bounded_and_a_new_key_is_learnt(gate, github, monkeypatch):
    await gate.admit(gate.posted())
    monkeypatch.setattr("runferry.sandbox.workflows.OIDC_KEY_ID", "new")
    github.oidc_key = generate_key()
    deployments = [gate.posted() for _ in range(3)]
    gate.later = 10
    for deployment in deployments:
        with pytest.raises(Refusal, match=r"a key that .* does not list"):
            await gate.admit(deployment)
    assert len(github.requests("get_oidc_keys")) == 2

    monkeypatch.setattr("runferry.sandbox.routes.actions.OIDC_KEY_ID", "new")
    gate.later = 0
    monkeypatch.setattr(github, "now", lambda now=github.now: now() + 20)
    assert await gate.admit(gate.posted())


@pytest.mark.parametrize(("failing", "service"), [("well-known/jwks", "oidc"), ("actions/runs", "github")])
async def test_a_failing_github_is_logged_and_refuses_nothing(gate, github, monkeypatch, failing, service):
    monkeypatch.setattr("runferry.outage.log", log := CapturingLogger())
    deployment = gate.posted(github.start_job(pull=github.open_pull()))
    with github.faults.outage(failing, status=503), pytest.raises(UnavailableError):
        await gate.admit(deployment)
    gate.later = 10
    assert await gate.admit(deployment)
    logged = [(call.args[0], call.kwargs["service"]) for call in log.calls]
    assert logged == [("outage.started", service), ("outage.ended", service)]


@pytest.mark.parametrize(
    ("named", "ref"),
    [
        ("main", "refs/heads/main"),
        ("topic", "refs/heads/topic"),
        ("v1", "refs/tags/v1"),
        (None, "refs/heads/main"),
    ],
)
async def test_a_persons_ref_is_looked_up(gate, github, named, ref):
    github.repo.commit({"a": "1"}, branch="topic")
    github.repo.tag("v1", "topic")
    request = await gate.admit(gate.posted_by_person(named or github.repo.sha))
    assert (request.origin.ref, request.origin.actor) == (ref, "ada")
    assert request.intent.check_name == "runferry (manual): ci"


async def test_a_tag_that_is_named_like_a_branch_is_not_that_branch(gate, github):
    github.repo.tag("main", github.repo.commit({"a": "1"}, branch="topic"))
    origin = (await gate.admit(gate.posted_by_person("tags/main") | {"ref": "main"})).origin
    assert (origin.ref, origin.branch) == ("refs/tags/main", None)


async def test_a_person_and_a_partial_request_never_promote(gate, github):
    gate.policy = {"promote": ["ghcr.io/acme/jax"]}
    job = {"image": "${{ vars.IMAGE }}"}
    partial = await gate.admit(gate.posted(request=submission(github, job, top=PROMOTING, only=["test"])))
    manual = await gate.admit(gate.posted_by_person("main", submission(github, job, top=PROMOTING)))
    assert partial.intent.check_name == "runferry (partial): ci"
    for request in (partial, manual):
        assert (request.intent.settings.promote, request.followups["promote"].status) == (None, "skipped")


async def test_jobs_get_the_pinned_image_and_the_submission_stays_as_sent(gate, github):
    gate.policy = {"promote": ["ghcr.io/acme/jax"], "images": ["ghcr.io/acme/jax:nightly-*"]}
    gate.pinned = {"IMAGE": PINNED}
    sent = submission(github, {"image": "${{ vars.IMAGE }}"}, top=PROMOTING)
    request = await gate.admit(gate.posted(request=sent))
    assert request.jobs[0].spec.image == request.intent.settings.vars["IMAGE"] == PINNED
    assert request.intent.submission == sent

    check_again(gate.config(), request.origin, request.jobs[0])  # as after a restart
    gate.policy["images"] = ["ghcr.io/acme/other"]
    with pytest.raises(InputError, match="images: "):
        check_again(gate.config(), request.origin, request.jobs[0])


async def test_a_job_at_each_limit_is_admitted_and_one_that_asks_for_no_time_gets_the_limit(gate, github):
    gate.policy = {
        "max_nodes": 2,
        "max_gpus": 16,
        "max_minutes": 90,
        "partitions": ["ci"],
        "images": ["none"],
    }
    job = {"nodes": 2, "gpus-per-node": 8, "slurm": {"partition": "ci"}}
    [admitted] = (await gate.admit(gate.posted(request=submission(github, job)))).jobs
    assert (admitted.demand.nodes, admitted.demand.gpus, admitted.spec.timeout_minutes) == (2, 16, 90)


async def test_a_job_gets_the_secrets_that_it_names_and_all_are_masked(gate, github, tmp_path):
    key = PrivateKey.generate()
    key.save(tmp_path / "key")
    for name in ("granted", "unused", "registry", "foreign"):
        (tmp_path / name).write_bytes(f"\ufeff{name}-value \r\n".encode())
    gate.policy = {"secrets": ["GRANTED", "UNUSED"]}
    gate.sections = {
        "sealing_key_files": [tmp_path / "key"],
        "secrets": {name.upper(): {"file": tmp_path / name} for name in ("granted", "unused", "foreign")},
        "registries": {"nvcr.io": {"username": "op", "password_file": tmp_path / "registry"}},
        "targets": {"dgx": {"kind": "slurm", "workspace": "/nfs", "registries": ["nvcr.io"]}},
    }
    credentials = {"username": "ci", "password-secret": "PULL"}
    sent = submission(
        github, {"secrets": ["GRANTED"], "image": "ghcr.io/acme/jax", "credentials": credentials}
    )
    sealed = seal_secrets(key.public, {"PULL": "pull-value"}, sent, "sandbox/repo", github.repo.sha)
    request = await gate.admit(gate.posted(request=sent.model_copy(update={"sealed_secrets": sealed})))

    found = job_secrets(gate.config(), request, request.jobs[0], request.jobs[0].target)
    assert found.values == {"GRANTED": "granted-value"}
    assert found.logins == [Login("nvcr.io", "op", "registry-value"), Login("ghcr.io", "ci", "pull-value")]
    sent, by_file = known_secrets(gate.config(), request)
    assert (sent, {*by_file.values()}) == (
        ["pull-value"],
        {"granted-value", "unused-value", "registry-value"},
    )
    assert "-value" not in request.intent.model_dump_json() + repr(found)

    (tmp_path / "unused").unlink()
    assert known_secrets(gate.config(), request)[1][tmp_path / "unused"] == ""


async def test_a_baseline_that_lacks_a_gates_key_is_refused_before_the_job_runs(gate, github):
    gates = [{"tag": "loss", "better": "lower", "tolerance": "5%"}]
    job = {"metrics": {"files": "*.json", "baseline": "base.json", "gates": gates}}
    with pytest.raises(Refusal, match=r"base\.json has no key 'loss'"):
        await gate.admit(gate.posted(request=submission(github, job, files={"base.json": '{"los": 1}'})))
