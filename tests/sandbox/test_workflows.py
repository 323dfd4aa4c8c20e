from urllib.parse import urlsplit

import jwt
import pytest


@pytest.mark.parametrize(
    ("event", "ref", "sha", "head", "origin"),
    [
        ("push", "refs/heads/main", "base", "base", "sandbox/repo"),
        ("schedule", "refs/heads/main", "base", "base", "sandbox/repo"),
        ("pull_request", "refs/pull/1/merge", "merge", "head", "eve/repo"),
        ("pull_request_target", "refs/heads/main", "base", "head", "eve/repo"),
        ("issue_comment", "refs/heads/main", "base", "base", "sandbox/repo"),
    ],
)
async def test_each_event_has_githubs_ref_commit_and_origin(api, sandbox, event, ref, sha, head, origin):
    pull = sandbox.open_pull(author="eve", fork=True)
    commits = {"base": sandbox.repo.sha, "head": pull.head_sha, "merge": pull.merge_sha}
    assert len(set(commits.values())) == 3
    env = sandbox.start_job(event=event, pull=None if event in ("push", "schedule") else pull).env
    run = (await api.app(f"GET ~/actions/runs/{env['GITHUB_RUN_ID']}")).json()
    assert (env["GITHUB_EVENT_NAME"], env["GITHUB_REF"], env["GITHUB_SHA"]) == (event, ref, commits[sha])
    assert (run["head_sha"], run["head_repository"]["full_name"]) == (commits[head], origin)
    assert ("ACTIONS_ID_TOKEN_REQUEST_URL" in env) == (event != "pull_request")


async def test_a_run_is_attempted_again_only_once_it_has_ended(api, sandbox):
    passed = sandbox.start_job(name="lint")
    run, failed = passed.run, passed.run.add_job("gpu")
    token = sandbox.start_job(permissions={"actions": "write"}).token

    async def post(route):
        return (await api.call(f"POST ~/actions/runs/{run.id}/{route}", token=token)).status

    assert await post("rerun") == 403
    passed.end("success")
    failed.end("failure")
    assert await post("rerun-failed-jobs") == 201
    assert (run.attempt, [job.conclusion for job in run.jobs]) == (2, ["success", None])
    run.jobs[1].end("success")
    assert (await post("rerun-failed-jobs"), await post("rerun")) == (403, 201)
    assert (run.attempt, [job.conclusion for job in run.jobs]) == (3, [None, None])


async def test_only_the_triggering_run_shows_that_a_fork_caused_a_workflow_run(api, sandbox):
    cause = sandbox.start_job(pull=sandbox.open_pull(author="eve", fork=True)).run
    job = sandbox.start_job(triggered_by=cause)
    runs = [job.run.id, job.event["workflow_run"]["id"]]
    origins = [(await api.app(f"GET ~/actions/runs/{run}")).json()["head_repository"] for run in runs]
    assert [origin["full_name"] for origin in origins] == ["sandbox/repo", "eve/repo"]


async def test_a_pull_request_moves_on_and_its_run_does_not(api, sandbox):
    pull = sandbox.open_pull(changes={"a": "1"})
    run, first = sandbox.start_job(pull=pull).run, pull.head_sha
    second = pull.push({"a": "2"})
    shown = (await api.app(f"GET ~/actions/runs/{run.id}")).json()
    assert (shown["head_sha"], shown["pull_requests"][0]["head"]["sha"]) == (first, second)
    pull.close(merged=True)
    shown = (await api.app(f"GET ~/pulls/{pull.number}")).json()
    assert (shown["state"], shown["merged"], shown["head"]["sha"]) == ("closed", True, second)


async def test_one_job_can_end_while_its_run_goes_on(api, sandbox):
    job = sandbox.start_job()
    job.run.add_job("other")
    job.end("timed_out")
    jobs = (await api.app(f"GET ~/actions/runs/{job.run.id}/attempts/1/jobs")).json()["jobs"]
    assert [found["conclusion"] for found in jobs] == ["timed_out", None]
    assert (await api.app(f"GET ~/actions/jobs/{job.claims()['check_run_id']}")).json() == jobs[0]
    assert (await api.app(f"GET ~/actions/runs/{job.run.id}")).json()["status"] == "in_progress"


async def test_a_run_is_cancelled_once_and_rerun_as_a_new_attempt(api, sandbox):
    job = sandbox.start_job(permissions={"actions": "write"})
    run = f"~/actions/runs/{job.run.id}"
    assert (await api.app(f"POST {run}/cancel")).status == 403
    assert [(await api.call(f"POST {run}/cancel", token=job.token)).status for _ in range(2)] == [202, 409]
    assert job.run.rerun().env["GITHUB_RUN_ATTEMPT"] == "2"
    shown = [(await api.app(f"GET {path}")).json() for path in (f"{run}/attempts/1", run)]
    assert [(found["run_attempt"], found["conclusion"]) for found in shown] == [(1, "cancelled"), (2, None)]
    assert (await api.app(f"GET {run}/attempts/3")).status == 404


@pytest.mark.parametrize("enterprise", [False, True])
async def test_a_jobs_oidc_token_verifies_with_the_published_key(api, sandbox, enterprise):
    sandbox.options.enterprise = enterprise
    job = sandbox.start_job()
    env = job.env
    issuer = f"https://{urlsplit(env['GITHUB_API_URL']).hostname}/_services/token"
    ask = f"GET {env['ACTIONS_ID_TOKEN_REQUEST_URL']}&audience=hash"
    token = (await api.call(ask, token=env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"])).json()["value"]
    keys_url = (await api.call(f"GET {issuer}/.well-known/openid-configuration")).json()["jwks_uri"]
    keys = jwt.PyJWKSet.from_dict((await api.call(f"GET {keys_url}")).json())
    key = keys[jwt.get_unverified_header(token)["kid"]].key
    timeless = dict.fromkeys(("verify_exp", "verify_iat", "verify_nbf"), False)
    claims = jwt.decode(token, key, ["RS256"], timeless, audience="hash", issuer=issuer)
    assert (claims["repository_id"], claims["exp"]) == (str(sandbox.repo.id), api.time + 300)
    assert claims.get("check_run_id") == (None if enterprise else str(job.id))
    assert (await api.call(ask, token=job.token)).status == 401
    job.end()
    assert (await api.call(ask, token=env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"])).status == 401


async def test_enterprise_server_answers_only_below_its_prefix(api, sandbox):
    sandbox.options.enterprise = True
    assert (await api.app(f"GET {sandbox.url}/api/v3/repos/sandbox/repo")).status == 200
    assert (await api.app(f"GET {sandbox.url}/repos/sandbox/repo")).status == 404
    assert (await api.graphql("{rateLimit {used}}")).status == 200
    assert (
        await api.app(f"POST {sandbox.url}/api/v3/graphql", {"query": "{rateLimit {used}}"})
    ).status == 404
