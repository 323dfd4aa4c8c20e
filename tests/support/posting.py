"""Posts requests to a running sandbox by hand, so that a test can get any part of one wrong."""

import json
import secrets
import urllib.request

from runferry.model.data.submission import Submission
from runferry.model.protocol.payload import TASK, audience_of, write_body, write_payload

RUN_FILE = "ci.yml"


def submission(github, job=None, *, top=None, files=None, **fields):
    """A request for one job named `test`. `job` holds its keys, and `top` the run file's others."""
    job = job or {}
    job = job if "script" in job or "manifest" in job else {"run": "true", **job}
    run_file = json.dumps({"name": "ci", "jobs": {"test": job}, **(top or {})})
    defaults = {"id": secrets.token_hex(8), "queue": "runferry", "accept_by": github.now() + 600}
    return Submission(file=RUN_FILE, files={RUN_FILE: run_file, **(files or {})}, **defaults | fields)


def signed(job, request, **altered):
    """The payload as the workflow job would make it, but for the altered claims."""
    body = write_body(request)
    return write_payload(body, job.oidc_token(audience_of(body), **altered))


def unsigned(request):
    return write_payload(write_body(request))


def post(github, repo, token, ref, payload):
    """Returns the deployment as GitHub shows it."""
    deployment = {"ref": ref, "task": TASK, "environment": "runferry", "payload": payload}
    call = urllib.request.Request(
        f"{github.api_url}/repos/{repo.full_name}/deployments",
        json.dumps(deployment | {"auto_merge": False, "required_contexts": []}).encode(),
        {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(call, timeout=30) as reply:
        return json.load(reply)


def post_from(job, payload):
    return post(job.run.world, job.run.repo, job.token, job.run.sha, payload)
