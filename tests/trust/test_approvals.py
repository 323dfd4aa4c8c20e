"""A fork's commit runs only after a maintainer's comment, and gets nothing that the default branch has."""

import asyncio
import json

import pytest

from runferry.errors import UnavailableError
from runferry.model.protocol.sealing import PrivateKey, seal_secrets
from runferry.trust.policy import Refusal
from tests.support.forks import FORK_RULE, admit_forks, approval, open_fork_pull, post_approval
from tests.support.posting import RUN_FILE, post, signed, submission
from tests.support.simulation.world import simulated

SCRIPT = "#!/bin/bash\necho {}\n"
MAINS_RULE = {"when": {"refs": ["main"]}, "max_gpus": 64, "secrets": ["TOKEN"], "issues": True}


@pytest.fixture
def admit(gate, github):
    gate.policy = {"max_gpus": 8, "rules": [MAINS_RULE, FORK_RULE]}

    def admit(ci_job, job=None, **fields):
        sent = submission(github, job, approval_comment_id=ci_job.run.comment.id, **fields)
        return gate.admit(gate.posted(ci_job, sent))

    return admit


async def test_the_approved_commits_merge_runs_untrusted_under_the_usual_name(admit, github):
    pull = open_fork_pull(github)
    ci_job = approval(github, pull, f" /runferry test {pull.head_sha.upper()} \r\n\r\nThanks!")
    request = await admit(ci_job, top={"on-failure": {"issue": {"title": "Failed"}}})
    origin, [job] = request.origin, request.jobs
    assert (origin.sha, origin.head_sha) == (pull.merge_sha, pull.head_sha)
    assert (origin.ref, origin.branch, origin.actor) == (f"refs/pull/{pull.number}/merge", None, "maintainer")
    assert (origin.trusted, origin.trust_scope) == (False, f"pull:{pull.number}")
    assert (request.check_name, job.target) == ("runferry: ci", "quarantine")
    assert job.spec.env["GITHUB_SHA"] == pull.merge_sha
    assert (request.intent.settings.issue, request.followups["issue"].status) == (None, "skipped")
    assert request.notes == []


async def test_a_comment_that_is_no_valid_approval_is_refused_and_leaves_no_check(admit, github):
    def edited(pull):
        ci_job = approval(github, pull)
        ci_job.run.comment.edited_at = github.now() + 5
        return ci_job

    def of_another_person(pull):
        ci_job = approval(github, pull, "Nice", by="passer-by", role=None)
        ci_job.run.comment = approval(github, pull).run.comment
        return ci_job

    def followed_by(change):
        def comment(pull):
            ci_job = approval(github, pull)
            change(pull)
            return ci_job

        return comment

    def from_a_push(pull):
        ci_job = github.start_job()
        ci_job.run.comment = approval(github, pull).run.comment
        return ci_job

    cases = [
        (edited, "the comment was edited"),
        (of_another_person, "the comment is not by passer-by"),
        (lambda pull: approval(github, pull, by="reader", role="triage"), "reader has no write permission"),
        (lambda pull: approval(github, pull, f"/runferry test {pull.head_sha[:12]}"), "the commit's full id"),
        (lambda pull: approval(github, pull, f"Do not\n/runferry test {pull.head_sha}"), "must read"),
        (followed_by(lambda pull: pull.push({"b": "2"})), "Each push needs a new approval"),
        (followed_by(lambda pull: pull.close()), "is not an open pull request"),
        (followed_by(lambda pull: pull.issue.comments.clear()), "the comment is gone"),
        (lambda pull: approval(github, github.open_pull()), "is not from a fork"),
        (followed_by(lambda pull: setattr(pull, "mergeable", False)), "conflicts with its base"),
        (from_a_push, "only an issue_comment workflow"),
    ]
    for comment, message in cases:
        with pytest.raises(Refusal, match=f"^approval: .*{message}") as refusal:
            await admit(comment(open_fork_pull(github)))
        assert not refusal.value.leaves_check and len(str(refusal.value)) <= 140


async def test_the_tokens_main_grants_nothing(admit, gate, github, tmp_path):
    pull = open_fork_pull(github)
    for job, message in [
        ({"gpus-per-node": 9}, "max_gpus: 9 GPUs is over the limit of 8"),
        ({"secrets": ["TOKEN"]}, "secrets: TOKEN is not given to an untrusted request"),
        ({"target": "dgx"}, "targets: "),
    ]:
        with pytest.raises(Refusal, match=message):
            await admit(approval(github, pull), job)

    sealed = seal_secrets(PrivateKey.generate().public, {"A": "b"}, submission(github), "sandbox/repo", "0")
    with pytest.raises(Refusal, match="secrets: a request for a fork's commit cannot send any"):
        await admit(approval(github, pull), sealed_secrets=sealed)

    for policy, message in [
        ({"forks": True, "events": ["issue_comment"]}, "rules: no rule with"),
        ({"rules": [{"when": {"events": ["issue_comment"]}}]}, "rules: no rule with"),
        ({"rules": [FORK_RULE | {"when": {"fork": True, "refs": ["main"]}}]}, "rules: no rule with"),
        ({"rules": [FORK_RULE], "refs": ["main"]}, r"refs: refs/pull/\d+/merge is not allowed"),
        (
            {"rules": [{"when": {"fork": True}, "trusted": True}], "forks": True},
            "trusted: .* may not use dgx",
        ),
    ]:
        gate.policy = policy
        with pytest.raises(Refusal, match=message) as refusal:
            await admit(approval(github, pull))
        assert refusal.value.leaves_check and refusal.value.origin.head_sha == pull.head_sha


async def test_a_rule_for_forks_admits_neither_an_unapproved_run_nor_any_comment(admit, gate, github):
    pull = open_fork_pull(github)
    own_run, token = github.start_job(pull=pull), github.start_job().token  # forks can be sent write tokens
    with pytest.raises(Refusal, match="forks: a fork caused this run"):
        await gate.admit(
            post(github, github.repo, token, pull.merge_sha, signed(own_run, submission(github)))
        )
    with pytest.raises(Refusal, match="events: the event issue_comment is not allowed"):
        await gate.admit(gate.posted(approval(github, pull)))


async def test_scripts_are_the_commits_and_the_rest_is_the_default_branchs(admit, github):
    gates = [{"tag": "loss", "better": "lower", "tolerance": "5%"}]
    job = {"script": "job.sub", "metrics": {"files": "*.json", "baseline": "base.json", "gates": gates}}
    files = {"job.sub": SCRIPT.format("main"), "base.json": '{"loss": 1}'}
    github.repo.commit(submission(github, job, files=files).files)

    def approved(changes, **sent):
        return admit(
            approval(github, open_fork_pull(github, changes, f"user{github.next_id()}")),
            job,
            files=files | sent,
        )

    request = await approved(
        {"job.sub": "\ufeff#!/bin/bash\r\necho fork\r\n", RUN_FILE: "{}", "base.json": "{}"}
    )
    assert request.jobs[0].spec.script.text == SCRIPT.format("fork")
    assert request.jobs[0].spec.metrics.baseline.text == '{"loss": 1}'
    [note] = request.notes
    assert f"that the pull request changes: {RUN_FILE}, base.json. To test those, push" in note
    assert request.check_name == "runferry: ci [default branch's files]"
    assert (await approved({"job.sub": SCRIPT.format("fork")})).check_name == "runferry: ci"

    for changes, sent, message in [
        ({"job.sub": "#!/bin/bash\n#SBATCH --gpus=9\n"}, {}, "max_gpus: "),
        ({"job.sub": None}, {}, "merge has no script job.sub"),
        ({"job.sub": b"\xff\xfe"}, {}, "job.sub of commit .*not UTF-8"),
        ({"job.sub": None, "job.sub/a": ""}, {}, "job.sub of commit .* is not a plain file"),
        ({"base.json": '{"loss": 9}'}, {"base.json": '{"loss": 9}'}, "base.json is not the default branch's"),
    ]:
        with pytest.raises(Refusal, match=message):
            await approved(changes, **sent)


async def test_the_merge_of_another_head_never_runs(admit, github):
    pull = open_fork_pull(github, {"a": "never approved"})
    ref = f"refs/pull/{pull.number}/merge"
    stale = github.repo.refs[ref]
    pull.push({"a": "approved"})
    fresh, github.repo.refs[ref], pull.mergeable = github.repo.refs[ref], stale, None

    with pytest.raises(UnavailableError, match="has not merged"):
        await admit(approval(github, pull))
    with pytest.raises(Refusal, match="has not merged"):
        await admit(approval(github, pull), accept_by=github.now() + 30)
    github.repo.refs[ref] = fresh
    assert (await admit(approval(github, pull))).origin.sha == fresh.sha


@simulated
async def test_a_fork_that_changes_the_run_file_gets_no_check_of_the_required_name(world):
    admit_forks(world)
    world.start()
    top = {"name": "gate"}
    world.github.repo.commit({RUN_FILE: json.dumps(top | {"jobs": {"a": {"run": "true"}}})})
    pull = open_fork_pull(world.github, {RUN_FILE: "jobs: ["})
    posted = await (await post_approval(world, approval(world.github, pull), {"a": {}}, top=top)).ended()

    assert (posted.summary.conclusion, world.github.checks(name="runferry: gate")) == ("success", [])
    assert "push its commit to a branch" in posted.summary.summary


async def test_a_run_file_that_only_the_fork_has_is_refused(admit, github):
    with pytest.raises(Refusal, match=f"{RUN_FILE} is not the default branch's"):
        await admit(approval(github, open_fork_pull(github, submission(github).files)))


@simulated
async def test_a_push_cancels_the_request_and_its_approval_counts_no_more(world):
    admit_forks(world)
    world.start()
    pull = open_fork_pull(world.github)
    ci_job, first_head = approval(world.github, pull), pull.head_sha
    first = await post_approval(world, ci_job, {"a": {"SECONDS": 500}}, detach=True)
    await world.until(world.cluster.live)

    pull.push({"a": "2"})
    await first.ended(20)
    assert (first.summary.conclusion, first.summary.head_sha) == ("cancelled", first_head)
    assert "needs a new approval" in first.summary.title + first.summary.summary

    again = await (await post_approval(world, ci_job.run.rerun(), {"a": {}})).ended()
    assert "Each push needs a new approval" in again.answer.description
    await world.until(lambda: world.logged("request.refused"))
    [refused] = world.logged("request.refused")
    assert (refused["actor"], refused["ref"], refused["run"]) == (
        "maintainer",
        "refs/heads/main",
        ci_job.run.id,
    )

    second = await (await post_approval(world, approval(world.github, pull), {"a": {}})).ended()
    assert (second.summary.conclusion, second.summary.head_sha) == ("success", pull.head_sha)
    assert len(world.cluster.runs) == 2 and not world.github.repo.checks_by_commit[world.github.repo.sha]
    admitted = world.logged("request.admitted")[-1]
    assert (admitted["ref"], admitted["trusted"]) == (f"refs/pull/{pull.number}/merge", False)


@simulated
async def test_a_concurrency_group_holds_only_within_one_scope(world):
    admit_forks(world)
    world.start()
    jobs, top = {"a": {"SECONDS": 60}}, {"concurrency": "all"}
    one, other = (open_fork_pull(world.github, author=name) for name in ("one", "other"))
    posted = [await world.post(jobs, top=top)]
    for pull in (one, other, one):
        await asyncio.sleep(3)
        posted.append(await post_approval(world, approval(world.github, pull), jobs, top=top))
    conclusions = [(await each.ended()).summary.conclusion for each in posted]
    assert conclusions == ["success", "cancelled", "success", "success"]
