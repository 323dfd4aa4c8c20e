"""Workflow runs and jobs, and the issuer of the OIDC tokens by which a job proves where it comes from."""

from jwt.algorithms import RSAAlgorithm

from runferry.sandbox.http.routing import API, SITE, Call
from runferry.sandbox.http.shapes import identity, links, repo_page, repo_url, show_account, show_repository
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, not_found, reply, timestamp
from runferry.sandbox.workflows import OIDC_KEY_ID, Job, Run


@API.add("GET {repo}/actions/runs/{run_id}", "actions:read")
@API.add("GET {repo}/actions/runs/{run_id}/attempts/{attempt_number}", "actions:read")
def get_run(call: Call) -> HttpResponse:
    return reply(_show_run(call, *_find(call)))


@API.add("GET {repo}/actions/runs/{run_id}/attempts/{attempt_number}/jobs", "actions:read")
def list_jobs(call: Call) -> HttpResponse:
    run, attempt = _find(call)
    return call.page(call.listed(run.attempts[attempt - 1]), lambda job: _show_job(call, job), "jobs")


@API.add("GET {repo}/actions/jobs/{job_id}", "actions:read")
def get_job(call: Call) -> HttpResponse:
    runs = [run for run in list(call.world.runs.values()) if run.repo is call.repo]
    jobs = {job.id: job for run in runs for attempt in run.attempts for job in attempt}
    return reply(_show_job(call, call.lookup(jobs, "job_id")))


@API.add("POST {repo}/actions/runs/{run_id}/cancel", "actions:write", writes="update")
def cancel_run(call: Call) -> HttpResponse:
    run, attempt = _find(call)
    if run.conclusion(attempt):
        raise ApiError(409, "Cannot cancel a workflow run that is completed.")
    run.cancel()
    return reply({}, 202)


@API.add("POST {repo}/actions/runs/{run_id}/rerun", "actions:write", writes="update")
def rerun(call: Call) -> HttpResponse:
    return _start_attempt(call, only_failed=False)


@API.add("POST {repo}/actions/runs/{run_id}/rerun-failed-jobs", "actions:write", writes="update")
def rerun_failed_jobs(call: Call) -> HttpResponse:
    return _start_attempt(call, only_failed=True)


def _start_attempt(call: Call, only_failed: bool) -> HttpResponse:
    run, attempt = _find(call)
    conclusion = run.conclusion(attempt)
    if conclusion is None and run.on_rerun is None:
        raise ApiError(403, "This workflow is already running")
    if only_failed and conclusion == "success":
        raise ApiError(403, "This workflow run cannot be retried")
    run.rerun(only_failed=only_failed)
    return reply({}, 201)


def _find(call: Call) -> tuple[Run, int]:
    run = call.lookup(call.world.runs, "run_id")
    attempt = int(call.params.get("attempt_number", run.attempt))
    if run.repo is not call.repo or not 1 <= attempt <= run.attempt:
        raise not_found()
    return run, attempt


def _show_run(call: Call, run: Run, attempt: int) -> Json:
    world, conclusion = call.world, run.conclusion(attempt)
    url = f"{repo_url(world, run.repo)}/actions/runs/{run.id}"
    times = [job.completed_at or job.created_at for job in run.attempts[attempt - 1]]
    return {
        **identity("WFR", run.id),
        "name": run.name,
        "display_title": run.name,
        "path": run.workflow,
        "workflow_id": run.repo.id,
        "event": run.event,
        "run_number": run.number,
        "run_attempt": attempt,
        "status": "completed" if conclusion else "in_progress",
        "conclusion": conclusion,
        "head_branch": run.head_branch,
        "head_sha": run.head_sha,
        "head_commit": None,
        "repository": show_repository(world, run.repo),
        "head_repository": show_repository(world, run.head_repository),
        "pull_requests": _show_pulls(call, run),
        "actor": show_account(world, run.actor),
        "triggering_actor": show_account(world, run.actor),
        "created_at": timestamp(run.created_at),
        "run_started_at": timestamp(run.created_at),
        "updated_at": timestamp(max(times, default=run.created_at)),
        "url": url,
        "html_url": f"{repo_page(world, run.repo)}/actions/runs/{run.id}",
        **links(url, "jobs logs check_suite artifacts cancel rerun workflow"),
    }


def _show_pulls(call: Call, run: Run) -> list[Json]:
    """GitHub lists only open pull requests from the same repository, each with its head of today."""
    pull, repo = run.pull, run.repo
    if pull is None or pull.head_repository is not repo or pull.issue.state != "open":
        return []
    if pull.branch != run.head_branch:
        return []
    url = repo_url(call.world, repo)
    brief = {"id": repo.id, "name": repo.name, "url": url}
    head = {"ref": pull.branch, "sha": pull.head_sha, "repo": brief}
    base = {"ref": repo.default_branch, "sha": repo.sha, "repo": brief}
    numbers = {"id": pull.issue.id, "number": pull.number}
    return [numbers | {"url": f"{url}/pulls/{pull.number}", "head": head, "base": base}]


def _show_job(call: Call, job: Job) -> Json:
    run, url = job.run, repo_url(call.world, call.repo)
    return {
        **identity("CR", job.id),
        "name": job.name,
        "run_id": run.id,
        "run_attempt": job.attempt,
        "workflow_name": run.name,
        "head_branch": run.head_branch,
        "head_sha": run.head_sha,
        "status": "completed" if job.conclusion else "in_progress",
        "conclusion": job.conclusion,
        "created_at": timestamp(job.created_at),
        "started_at": timestamp(job.created_at),
        "completed_at": timestamp(job.completed_at),
        "labels": ["ubuntu-latest"],
        "url": f"{url}/actions/jobs/{job.id}",
        "run_url": f"{url}/actions/runs/{run.id}",
        "check_run_url": f"{url}/check-runs/{job.id}",
        "html_url": f"{repo_page(call.world, call.repo)}/actions/runs/{run.id}/job/{job.id}",
        **dict.fromkeys(("runner_id", "runner_name", "runner_group_id", "runner_group_name")),
    }


@SITE.add("GET /_services/token/.well-known/openid-configuration")
def get_oidc_configuration(call: Call) -> HttpResponse:
    issuer = call.world.issuer
    return reply(
        {
            "issuer": issuer,
            "jwks_uri": f"{issuer}/.well-known/jwks",
            "subject_types_supported": ["public", "pairwise"],
            "response_types_supported": ["id_token"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "scopes_supported": ["openid"],
        }
    )


@SITE.add("GET /_services/token/.well-known/jwks")
def get_oidc_keys(call: Call) -> HttpResponse:
    key = RSAAlgorithm.to_jwk(call.world.oidc_key.public_key(), as_dict=True)
    return reply({"keys": [key | {"kid": OIDC_KEY_ID, "alg": "RS256", "use": "sig"}]})


@SITE.add("GET /_services/token/runs/{run_id}/jobs/{job_id}")
def get_oidc_token(call: Call) -> HttpResponse:
    job = call.lookup({job.id: job for job in call.lookup(call.world.runs, "run_id").jobs}, "job_id")
    scheme, _, token = call.request.headers.get("authorization", "").partition(" ")
    known = scheme.lower() == "bearer" and token == job.oidc_request_token
    if not known or job.caller.expires_at <= call.world.now():
        raise ApiError(401, "Bad credentials")
    return reply({"value": job.oidc_token(call.query.get("audience"))})
