"""Deployments and their statuses, with the defaults that make them awkward as a queue."""

import json
from typing import Any, Literal

from pydantic import Field

from runferry.sandbox.commits import Commit
from runferry.sandbox.http.routing import API, Body, Call, DatedT
from runferry.sandbox.http.shapes import identity, repo_url, show_account
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, reply, timestamp
from runferry.sandbox.records import DeploymentStatus, StoredDeployment

FILTERS = ("sha", "ref", "task", "environment")


class NewDeployment(Body):
    """The body of a call that creates a deployment."""

    ref: str
    task: str = "deploy"
    auto_merge: bool = True
    required_contexts: list[str] | None = None
    payload: dict[str, Any] | str = Field({})
    environment: str = Field("production", max_length=255)
    description: str | None = None
    transient_environment: bool = False
    production_environment: bool | None = None


class NewStatus(Body):
    """The body of a call that adds a status to a deployment."""

    state: Literal["error", "failure", "inactive", "in_progress", "queued", "pending", "success"]
    description: str = Field("", max_length=140)
    target_url: str = ""
    log_url: str = Field("", pattern="^$|^https?://")
    environment_url: str = Field("", pattern="^$|^https?://")
    environment: str | None = None
    auto_inactive: bool = True


@API.add("POST {repo}/deployments", "deployments:write", writes="content")
def create_deployment(call: Call) -> HttpResponse:
    world, repo, new = call.world, call.repo, call.body(NewDeployment)
    commit = repo.resolve(new.ref)
    if commit is None:
        raise ApiError(422, f"No ref found for: {new.ref}")
    if edited := repo.edited_files():
        advice = "Restart the sandbox to serve the new files."
        raise ApiError(422, f"You have added or edited {edited[0]} since the sandbox started. {advice}")
    if len(_as_text(new.payload).encode()) > world.options.payload_bytes:
        raise ApiError(422, "Validation Failed: payload is too long")
    if new.auto_merge and repo.head not in commit.history():
        return reply({"message": f"Auto-merged {repo.default_branch} into {new.ref} on deployment."}, 202)
    if not _contexts_passed(call, commit, new.required_contexts):
        raise ApiError(409, f"Conflict: Commit status checks failed for {new.ref}.")
    production = new.production_environment
    deployment = StoredDeployment(
        id=world.next_id(),
        creator=call.caller.account,
        created_at=world.now(),
        updated_at=world.now(),
        sha=commit.sha,
        ref=new.ref,
        task=new.task,
        environment=new.environment,
        description=new.description,
        payload=new.payload,
        transient=new.transient_environment,
        production=new.environment == "production" if production is None else production,
    )
    repo.deployments[deployment.id] = deployment
    return reply(_show(call, deployment), 201)


@API.add("GET {repo}/deployments", "deployments:read")
def list_deployments(call: Call) -> HttpResponse:
    found = _in_order(call, list(call.repo.deployments.values()))
    for name in call.query.keys() & FILTERS:
        found = [deployment for deployment in found if getattr(deployment, name) == call.query[name]]
    return call.page(
        found, lambda item: _show(call, item), version=lambda item: (item.id, int(item.updated_at))
    )


@API.add("POST {repo}/deployments/{deployment_id}/statuses", "deployments:write", writes="check")
def create_status(call: Call) -> HttpResponse:
    deployment, new = call.lookup(call.repo.deployments, "deployment_id"), call.body(NewStatus)
    deployment.environment = new.environment or deployment.environment
    status = _add_status(call, deployment, new)
    if new.state == "success" and new.auto_inactive:
        for earlier in call.repo.deployments.values():
            same_place = earlier.id < deployment.id and earlier.environment == deployment.environment
            if same_place and earlier.state == "success" and not (earlier.transient or earlier.production):
                _add_status(call, earlier, NewStatus(state="inactive"))
    return reply(_show_status(call, deployment, status), 201)


@API.add("GET {repo}/deployments/{deployment_id}/statuses", "deployments:read")
def list_statuses(call: Call) -> HttpResponse:
    deployment = call.lookup(call.repo.deployments, "deployment_id")
    statuses = _in_order(call, deployment.statuses)
    return call.page(
        statuses, lambda item: _show_status(call, deployment, item), version=lambda item: item.id
    )


def _add_status(call: Call, deployment: StoredDeployment, new: NewStatus) -> DeploymentStatus:
    world = call.world
    status = DeploymentStatus(world.next_id(), call.caller.account, world.now(), new.state, new.description)
    status.log_url, status.environment_url = new.log_url or new.target_url, new.environment_url
    deployment.statuses.append(status)
    if world.options.status_bumps_deployment:
        deployment.updated_at = status.created_at
    return status


def _contexts_passed(call: Call, commit: Commit, required: list[str] | None) -> bool:
    """Left out, they are all of the commit's checks, which include the job that is asking."""
    if required == []:
        return True
    runs = [run for run in list(call.world.runs.values()) if commit.sha in (run.sha, run.head_sha)]
    conclusions = {job.name: job.conclusion for run in runs if run.repo is call.repo for job in run.jobs}
    conclusions |= {check.name: check.conclusion for check in call.repo.checks_by_commit[commit.sha]}
    return all(conclusions.get(name) in ("success", "neutral", "skipped") for name in required or conclusions)


def _in_order(call: Call, oldest_first: list[DatedT]) -> list[DatedT]:
    listed = call.listed(oldest_first)
    return listed[::-1] if call.world.options.newest_first else listed


def _as_text(payload: Json | str) -> str:
    return payload if isinstance(payload, str) else json.dumps(payload, separators=(",", ":"))


def _show(call: Call, deployment: StoredDeployment) -> Json:
    repository = repo_url(call.world, call.repo)
    url = f"{repository}/deployments/{deployment.id}"
    payload = _as_text(deployment.payload) if call.world.options.payload_as_string else deployment.payload
    return {
        **identity("DE", deployment.id),
        **{name: getattr(deployment, name) for name in FILTERS},
        "payload": payload,
        "description": deployment.description,
        "creator": show_account(call.world, deployment.creator),
        "created_at": timestamp(deployment.created_at),
        "updated_at": timestamp(deployment.updated_at),
        "transient_environment": deployment.transient,
        "production_environment": deployment.production,
        "url": url,
        "statuses_url": f"{url}/statuses",
        "repository_url": repository,
    }


def _show_status(call: Call, deployment: StoredDeployment, status: DeploymentStatus) -> Json:
    repository = repo_url(call.world, call.repo)
    deployment_url = f"{repository}/deployments/{deployment.id}"
    return {
        **identity("DES", status.id),
        "state": status.state,
        "description": status.description,
        "environment": deployment.environment,
        "creator": show_account(call.world, status.creator),
        "created_at": timestamp(status.created_at),
        "updated_at": timestamp(status.created_at),
        "target_url": status.log_url,
        "log_url": status.log_url,
        "environment_url": status.environment_url,
        "url": f"{deployment_url}/statuses/{status.id}",
        "deployment_url": deployment_url,
        "repository_url": repository,
    }
