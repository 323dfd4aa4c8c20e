"""Requests that must be refused, all through one real daemon, with a repository for each policy."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from runferry.model.config.load import load_config
from runferry.model.protocol.payload import audience_of, write_body, write_payload
from runferry.model.protocol.sealing import PrivateKey, seal_secrets
from runferry.sandbox.world import generate_key
from tests.support.github import new_sandbox, running
from tests.support.posting import post, post_from, signed, submission, unsigned
from tests.support.slurm import slurm, ssh_settings
from tests.support.stack import Stack
from tests.support.waiting import until

SEALING_KEY = PrivateKey.generate()
PERF = ".github/workflows/perf.yml"


def workflow(job=None, *, run=None, claims=None, **request):
    """A request that is made as it should be, but for what the arguments say."""

    def send(github, repo):
        runner = github.start_job(repo, **run or {})
        return post_from(runner, signed(runner, submission(github, job, **request), **claims or {}))

    return send


def script(*lines):
    text = "\n".join(["#!/bin/bash", *(f"#SBATCH {line}" for line in lines), "true", ""])
    return workflow({"script": "job.sub"}, files={"job.sub": text})


def payload(content):
    return lambda github, repo: post_from(github.start_job(repo), content)


def person(role, ref="main"):
    def send(github, repo):
        repo.commit({"a": "1"}, branch="topic")
        token = github.add_person(f"ada-{role}", "write", repo).token
        named = ref if ref != "commit" else repo.require("topic").sha
        deployment = post(github, repo, token, named, unsigned(submission(github)))
        github.add_person(f"ada-{role}", role, repo)  # as it is when the daemon asks
        return deployment

    return send


def without_token(github, repo):
    return post_from(github.start_job(repo), unsigned(submission(github)))


def with_another_requests_token(github, repo):
    job = github.start_job(repo)
    token = job.oidc_token(audience_of(write_body(submission(github))))
    return post_from(job, write_payload(write_body(submission(github)), token))


def with_a_forged_token(github, repo):
    return workflow(claims={"key": generate_key()})(github, repo)


def with_an_expired_token(github, repo):
    return workflow(claims={"iat": int(github.now()) - 900, "exp": int(github.now()) - 600})(github, repo)


def copied_from_another_repository(github, repo):
    return post_from(github.start_job(repo), signed(github.start_job(github.repo), submission(github)))


def copied_to_another_commit(github, repo):
    original = signed(github.start_job(repo), submission(github))
    repo.commit({"a": "1"}, branch="topic")
    return post_from(github.start_job(repo, ref="topic"), original)


def copied_by_a_person(github, repo):
    token = github.add_person("mallory", "write", repo).token
    return post(github, repo, token, repo.sha, signed(github.start_job(repo), submission(github)))


def from_a_fork(event, job=None):
    def send(github, repo):
        pull = github.open_pull(repo, {"a": "1"}, fork=True, author="stranger")
        runner = github.start_job(repo, event=event, pull=pull)
        token = github.start_job(repo).token  # a private repository can send write tokens to forks
        return post(github, repo, token, runner.run.sha, signed(runner, submission(github, job)))

    return send


def following(event, *, fork=False, names_it=True):
    def send(github, repo):
        pull = github.open_pull(repo, {"a": "1"}, fork=True, author="stranger") if fork else None
        cause = github.start_job(repo, event=event, pull=pull).run
        run = {"triggered_by": cause, "workflow": PERF}
        return workflow(run=run, triggering_run_id=cause.id if names_it else None)(github, repo)

    return send


def with_sealed_secret(*, key=SEALING_KEY, sha=None, **request):
    def send(github, repo):
        plain = submission(github, {"secrets": ["SENT"]}, **request)
        sealed = seal_secrets(key.public, {"SENT": "ghs_value"}, plain, repo.full_name, sha or repo.sha)
        job = github.start_job(repo)
        return post_from(job, signed(job, plain.model_copy(update={"sealed_secrets": sealed})))

    return send


def followup(key, content):
    return workflow({"image": "${{ vars.IMAGE }}"}, top={"vars": {"IMAGE": "ghcr.io/acme/jax"}, key: content})


@dataclass
class Row:
    send: Callable
    message: str
    policy: dict = field(default_factory=dict)


ISSUE = {"issue": {"title": "Nightly failed"}}
BISECT = {"bisect": {"image": "IMAGE", "good": "verified", "tags": "nightly-*"}}
PROMOTE = {"promote": {"image": "IMAGE", "tags": ["verified"]}}
FOLLOWS = {"workflow_run": ["perf.yml"]}

# These leave no check behind: their sender is unknown.
UNPROVEN = {
    "no token": Row(without_token, "token: the request has none", {"events": ["push", "manual"]}),
    "not a token": Row(
        lambda github, repo: payload(write_payload(write_body(submission(github)), "é.x"))(github, repo),
        "token: it is not an OIDC token",
    ),
    "wrong audience": Row(with_another_requests_token, "token: its audience is another request"),
    "wrong key": Row(with_a_forged_token, "token: its signature is not that of"),
    "wrong issuer": Row(workflow(claims={"iss": "https://evil.test"}), "token: its issuer is not"),
    "claim missing": Row(workflow(claims={"exp": None}), "token: it is not an OIDC token"),
    "expired": Row(with_an_expired_token, "token: it expired"),
    "another repository's": Row(copied_from_another_repository, "token: it was issued to another repository"),
    "another commit's": Row(copied_to_another_commit, "token: it was issued for commit"),
    "copied by a person": Row(copied_by_a_person, "token: the deployment was not made by its workflow"),
    "another queue's": Row(workflow(queue="staging"), "queue: the request was made for another queue"),
    "late": Row(workflow(accept_by=1), "accept-by: the daemon saw the request"),
    "not a request": Row(payload("deploy it"), "the payload"),
    "newer payload": Row(payload({"version": 4}), "the payload has version 4"),
    "person": Row(person("write"), "events: a person's request (the event manual) is not allowed"),
    "person who may only read": Row(person("read"), "has no write permission", {"events": ["manual"]}),
    "trigger not named": Row(
        following("schedule", names_it=False), "workflow_run: the request does not", FOLLOWS
    ),
}

FORBIDDEN = {
    "fork's pull request": Row(from_a_fork("pull_request"), "forks: a fork caused this run"),
    "pull_request_target": Row(
        from_a_fork("pull_request_target"), "events: the event pull_request_target is not"
    ),
    "fork by an allowed event": Row(
        from_a_fork("pull_request_target"), "forks: ", {"events": ["pull_request_target"]}
    ),
    "issue_comment": Row(
        workflow(run={"event": "issue_comment"}), "events: the event issue_comment is not allowed"
    ),
    "a stranger's star": Row(workflow(run={"event": "watch"}), "events: the event watch is not allowed"),
    "event left out": Row(workflow(), "events: the event push is not allowed", {"events": ["schedule"]}),
    "workflow not listed": Row(following("schedule"), "workflow_run: perf.yml may not be triggered"),
    "triggered by a fork": Row(
        following("pull_request", fork=True), "forks: a fork caused this run", FOLLOWS
    ),
    "triggered by a comment": Row(
        following("issue_comment"), "events: the event issue_comment, behind", FOLLOWS
    ),
    "triggered by an unlisted chain": Row(following("workflow_run"), "workflow_run: ci.yml may not", FOLLOWS),
    "ref": Row(workflow(run={"ref": "topic"}), "refs: refs/heads/topic is not allowed", {"refs": ["main"]}),
    "tag named as the branch": Row(
        workflow(run={"ref": "refs/tags/main"}), "refs: refs/tags/main", {"refs": ["main"]}
    ),
    "person's loose commit": Row(
        person("write", "commit"), "refs: a commit that", {"events": ["manual"], "refs": ["*"]}
    ),
    "actor": Row(workflow(run={"actor": "eve"}), "actors: eve is not allowed", {"actors": ["ada"]}),
    "bad run file": Row(workflow({"nodse": 2}), "ci.yml:1"),
    "target": Row(
        workflow({"target": "here"}), "targets: ci.yml:1: the job 'test' cannot use the target 'here'"
    ),
    "no target of two": Row(
        workflow(), "targets: ci.yml:1: the job 'test' needs a 'target'", {"targets": ["dgx", "here"]}
    ),
    "image": Row(
        workflow({"image": "evil.test/x"}), "images: evil.test/x is not", {"images": ["ghcr.io/acme/*"]}
    ),
    "no image": Row(workflow(), "images: job test (ci.yml:1) names no image", {"images": ["ghcr.io/acme/*"]}),
    "partition": Row(
        workflow({"slurm": {"partition": "prod"}}), "partitions: prod is not", {"partitions": ["ci"]}
    ),
    "second partition": Row(script("-p ci,prod"), "partitions: prod is not allowed", {"partitions": ["ci"]}),
    "component's default partition": Row(
        script("-p ci", "hetjob", "-N1"), "must name its partition", {"partitions": ["ci"]}
    ),
    "default partition": Row(workflow(), "must name its partition", {"partitions": ["ci"]}),
    "account": Row(script("--acco=rich"), "accounts: rich is not allowed", {"accounts": ["ci"]}),
    "nodes": Row(workflow({"nodes": 3}), "max_nodes: 3 nodes is over the limit of 2", {"max_nodes": 2}),
    "nodes of a range": Row(script("-N 1-8"), "max_nodes: 8 nodes", {"max_nodes": 2}),
    "nodes of an array": Row(script("-N2", "--array=1-4"), "max_nodes: 8 nodes", {"max_nodes": 4}),
    "nodes of components": Row(script("-N2", "hetjob", "-N3"), "max_nodes: 5 nodes", {"max_nodes": 4}),
    "GPUs": Row(workflow({"nodes": 2, "gpus-per-node": 8}), "max_gpus: 16 GPUs is over", {"max_gpus": 8}),
    "GPUs as gres": Row(script("-N2", "--gres=gpu:a100:8"), "max_gpus: 16 GPUs", {"max_gpus": 8}),
    "GPUs of whole nodes": Row(script("-N1", "--exclusive"), "max_gpus: the GPUs of", {"max_gpus": 8}),
    "minutes": Row(workflow({"timeout-minutes": 61}), "max_minutes: 61 minutes is over", {"max_minutes": 60}),
    "minutes of a script": Row(script("-t 2:00:00"), "max_minutes: 120 minutes", {"max_minutes": 60}),
    "endless script": Row(script("--time=0"), "max_minutes: the minutes of", {"max_minutes": 60}),
    "script without a time": Row(script("-N1"), "Set timeout-minutes", {"max_minutes": 60}),
    "s3": Row(
        workflow({"tests": "s3://results/team-b/x"}),
        "s3_prefixes: s3://results/team-b/x",
        {"s3_prefixes": ["s3://results/team"]},
    ),
    "secret not granted": Row(
        workflow({"secrets": ["OPERATORS"]}), "secrets: OPERATORS is neither granted nor sent"
    ),
    "secret for a fork": Row(
        from_a_fork("pull_request", {"secrets": ["OPERATORS"]}),
        "trusted: an untrusted request may not use dgx",
        {"forks": True, "secrets": ["OPERATORS"]},
    ),
    "its own token with detach": Row(
        with_sealed_secret(detach=True), "secrets: SENT is a workflow's own token"
    ),
    "secret for another key": Row(with_sealed_secret(key=PrivateKey.generate()), "which the daemon lacks"),
    "secret of another commit": Row(
        with_sealed_secret(sha="a" * 40), "secrets: they were sealed for another"
    ),
    "reply key": Row(workflow(reply_key="x"), "reply_key: "),
    "badge": Row(followup("badge", {"label": "CI"}), "badges: the run file has `badge`"),
    "issue": Row(followup("on-failure", ISSUE), "issues: the run file has `on-failure: issue`"),
    "bisect": Row(followup("on-failure", ISSUE | BISECT), "bisect: the run file has", {"issues": True}),
    "promote": Row(followup("on-success", PROMOTE), "promote: the run file has `on-success: promote`"),
    "publish": Row(
        followup("publish", {"files": "tb/**", "to": "board", "folder": "x"}),
        "publish: the destination board is not",
    ),
}
ROWS = UNPROVEN | FORBIDDEN


async def offer_all(github, folder, dgx):
    """Post every row to a daemon. Returns its stack, and each row's deployment once it is answered."""
    stack = Stack(github, folder)
    SEALING_KEY.save(folder / "known.key")
    (folder / "secret").write_text("value")
    stack.use(dgx={"kind": "slurm", **dgx}, here={"kind": "local"})
    stack.config |= {"sealing_key_files": ["known.key"], "secrets": {"OPERATORS": {"file": "secret"}}}
    repos, deployments = {}, {}
    for name, row in ROWS.items():
        policy = json.dumps(row.policy)
        if policy not in repos:
            repos[policy] = github.add_repository(f"team-{len(repos)}/repo")
            stack.config["repos"][repos[policy].full_name] = {"targets": ["dgx"], **row.policy}
        deployments[name] = repos[policy].deployments[row.send(github, repos[policy])["id"]]
    return stack, deployments


async def all_refused(stack):
    await stack.start()
    await until(lambda: len(stack.events("request.refused") + stack.events("request.admitted")) >= len(ROWS))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    async def ask(github, folder):
        stack, deployments = await offer_all(github, folder, {"workspace": str(folder / "nfs")})
        try:
            await all_refused(stack)
        finally:
            await stack.close()
        return stack, deployments

    with running(new_sandbox()) as github:
        return asyncio.run(ask(github, tmp_path_factory.mktemp("refusals")))


@pytest.mark.parametrize("name", ROWS)
def test_the_sender_and_the_operator_are_told_the_rule(answers, name):
    stack, deployments = answers
    deployment, message = deployments[name], ROWS[name].message
    assert [status.state for status in deployment.statuses] == ["error"]
    assert message in deployment.statuses[0].description
    [logged] = [line for line in stack.events("request.refused") if line["deployment"] == deployment.id]
    assert message in logged["reason"]
    checks = [check for check in stack.github.checks() if check.external_id == f"deployment-{deployment.id}"]
    shown = [(check.name, check.conclusion, message in check.summary) for check in checks]
    assert shown == ([] if name in UNPROVEN else [("runferry (refused): ci.yml", "failure", True)])


def test_none_is_admitted(answers):
    stack, _ = answers
    assert not stack.events("request.admitted") + stack.events("job.submitted")


@pytest.mark.slurm
async def test_slurm_sees_only_the_one_good_request(github, tmp_path, cluster_folder):
    stack, _ = await offer_all(github, tmp_path, {"workspace": str(cluster_folder), **ssh_settings()})
    try:
        await all_refused(stack)
        workflow({"target": "dgx"})(github, github.repo)
        assert (await stack.completed("runferry: ci")).conclusion == "success"
    finally:
        await stack.close()
    instance = load_config(stack.config_file).instance
    [good] = stack.events("job.submitted")

    def jobs_of_the_daemon():
        since = "--starttime=now-1hours"  # the default is midnight
        jobs = slurm("sacct", since, "--allusers", "--allocations", "--parsable2", "-o", "JobID,JobName")
        return [job.partition("|")[0] for job in jobs.splitlines() if instance in job]

    assert await until(jobs_of_the_daemon) == [good["native_id"]]


@pytest.mark.slow
async def test_a_replayed_request_runs_once_even_after_a_restart(stack, github):
    job = github.start_job()
    original = signed(job, submission(github, {"run": f"echo ran >> {stack.folder}/runs"}))
    post_from(job, original)
    await stack.start()
    await stack.completed("runferry: ci")
    await stack.crash()
    replay = post_from(github.start_job(), original)
    refusal = await stack.daemon.event("request.refused", deployment=replay["id"])
    assert "runs only once" in refusal["reason"]
    assert (stack.folder / "runs").read_text() == "ran\n"


async def test_submit_prints_the_rule_and_exits_2(stack):
    stack.policy["max_minutes"] = 10
    client = await stack.run("jobs: {test: {run: 'true', timeout-minutes: 11}}")
    assert client.code == 2
    assert "max_minutes: 11 minutes is over the limit of 10, in job test (ci.yml:1)" in client.output
