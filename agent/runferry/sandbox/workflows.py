"""Workflow runs, their attempts and jobs, and what Actions gives a job: an environment and tokens."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from runferry.sandbox.http.wire import Json
from runferry.sandbox.records import Account, Comment, Permissions, PullRequest, StoredRepository
from runferry.sandbox.world import ApiCaller, World

JOB_PERMISSIONS = {"contents": "read", "deployments": "write", "id-token": "write", "checks": "read"}
OIDC_KEY_ID = "sandbox"
CANCEL_GRACE_SECONDS = 300  # a cancelled job has this long to clean up, and its token with it


@dataclass(eq=False)
class Run:
    """A workflow run, with the jobs of each of its attempts."""

    world: World = field(repr=False)
    id: int
    number: int
    repo: StoredRepository
    event: str
    ref: str
    sha: str  # GITHUB_SHA: on a pull request, the merge commit
    head_sha: str
    head_branch: str
    head_repository: StoredRepository
    actor: Account
    workflow: str  # its path
    created_at: float
    name: str = "CI"
    pull: PullRequest | None = None
    triggered_by: "Run | None" = None
    comment: Comment | None = None  # the one that started an `issue_comment` run
    attempts: list[list["Job"]] = field(default_factory=lambda: [[]], repr=False)
    # For a run that has no runner to end its jobs. It can be re-run at any time, and this is given the new job.
    on_rerun: "Callable[[Job], None] | None" = field(default=None, repr=False)

    @property
    def attempt(self) -> int:
        return len(self.attempts)

    @property
    def jobs(self) -> list["Job"]:
        return self.attempts[-1]

    @property
    def workflow_ref(self) -> str:
        return f"{self.repo.full_name}/{self.workflow}@{self.ref}"

    def conclusion(self, attempt: int) -> str | None:
        """None until all of the attempt's jobs have ended."""
        conclusions = {job.conclusion for job in self.attempts[attempt - 1]}
        if None in conclusions or not conclusions:
            return None
        if conclusions & {"failure", "timed_out"}:
            return "failure"
        return "cancelled" if "cancelled" in conclusions else "success"

    def add_job(self, name: str = "build", permissions: Permissions | None = None) -> "Job":
        granted = JOB_PERMISSIONS if permissions is None else permissions
        if self.event == "pull_request" and self.head_repository is not self.repo:
            granted = {scope: "read" for scope in granted if scope != "id-token"}
        job = Job(self, self.attempt, name, granted)
        self.jobs.append(job)
        return job

    def cancel(self) -> None:
        for job in self.jobs:
            job.end("cancelled", grace_seconds=CANCEL_GRACE_SECONDS)

    def rerun(self, *, only_failed: bool = False) -> "Job":
        """Starts a new attempt with the same jobs, and returns the first that runs."""
        earlier = self.jobs
        self.cancel()
        self.attempts.append([])
        for job in earlier:
            again = self.add_job(job.name, job.permissions)
            if only_failed and job.conclusion == "success":
                again.end("success")  # GitHub lists it in the new attempt too
        first = next(job for job in self.jobs if job.conclusion is None)
        if self.on_rerun:
            self.on_rerun(first)
        return first


class Job:
    """A job of one attempt of a workflow run."""

    def __init__(self, run: Run, attempt: int, name: str, permissions: Permissions) -> None:
        world = run.world
        self.id = world.next_id()
        self.run = run
        self.attempt = attempt
        self.name = name
        self.permissions = permissions
        self.created_at = world.now()
        self.completed_at: float | None = None
        self.conclusion: str | None = None
        self.caller = ApiCaller(
            kind="workflow",
            account=world.actions.bot,
            budget=f"workflows of {run.repo.id}",
            permissions={"metadata": "read"} | {k.replace("-", "_"): v for k, v in permissions.items()},
            app=world.actions,
            repository_ids=frozenset({run.repo.id}),
        )
        self.token = world.issue_token("ghs_", self.caller)
        self.oidc_request_token = world.sign(f"job {self.id}")

    def end(self, conclusion: str = "cancelled", *, grace_seconds: float = 0) -> None:
        """Ends this job alone and tells nobody, as a dead runner does. Its token ends with it."""
        if self.conclusion is None:
            self.completed_at = self.run.world.now()
            self.conclusion = conclusion
            self.caller.expires_at = self.completed_at + grace_seconds

    @property
    def env(self) -> dict[str, str]:
        run, world = self.run, self.run.world
        claims = self.claims()
        env = {f"GITHUB_{name.upper()}": claims[name] for name in _CLAIMS_IN_ENVIRONMENT} | {
            "CI": "true",
            "GITHUB_ACTIONS": "true",
            "GITHUB_TOKEN": self.token,
            "GITHUB_API_URL": world.api_url,
            "GITHUB_GRAPHQL_URL": world.graphql_url,
            "GITHUB_SERVER_URL": world.url,
            "GITHUB_REF_NAME": run.ref.split("/", 2)[2],
            "GITHUB_JOB": self.name,
            "GITHUB_TRIGGERING_ACTOR": run.actor.login,
        }
        if self.permissions.get("id-token") == "write":
            env["ACTIONS_ID_TOKEN_REQUEST_URL"] = (
                f"{world.issuer}/runs/{run.id}/jobs/{self.id}?api-version=2.0"
            )
            env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"] = self.oidc_request_token
        return env

    @property
    def event(self) -> Json:
        """The parts of the file at GITHUB_EVENT_PATH that say where the run came from."""
        run = self.run
        event: Json = {"repository": {"id": run.repo.id, "full_name": run.repo.full_name}}
        if run.pull and run.event == "issue_comment":
            event["issue"] = {"number": run.pull.number, "pull_request": {}}
        elif run.pull:
            head = {"sha": run.head_sha, "ref": run.head_branch, "repo": {"id": run.head_repository.id}}
            event |= {"number": run.pull.number, "pull_request": {"number": run.pull.number, "head": head}}
        if run.comment:
            event["comment"] = {"id": run.comment.id, "body": run.comment.body}
        if cause := run.triggered_by:
            origin = {"id": cause.head_repository.id, "full_name": cause.head_repository.full_name}
            event["workflow_run"] = {"id": cause.id, "head_sha": cause.head_sha, "head_repository": origin}
        return event

    def claims(self) -> Json:
        run, repo = self.run, self.run.repo
        on_pull = run.event.startswith("pull_request")
        claims = {
            "sub": f"repo:{repo.full_name}:" + ("pull_request" if on_pull else f"ref:{run.ref}"),
            "repository": repo.full_name,
            "repository_id": str(repo.id),
            "repository_owner": repo.owner.login,
            "repository_owner_id": str(repo.owner.id),
            "repository_visibility": "private" if repo.private else "public",
            "run_id": str(run.id),
            "run_number": str(run.number),
            "run_attempt": str(self.attempt),
            "sha": run.sha,
            "ref": run.ref,
            "ref_type": "tag" if run.ref.startswith("refs/tags/") else "branch",
            "head_ref": run.head_branch if on_pull else "",
            "base_ref": repo.default_branch if on_pull else "",
            "event_name": run.event,
            "actor": run.actor.login,
            "actor_id": str(run.actor.id),
            "workflow": run.name,
            "workflow_ref": run.workflow_ref,
            "workflow_sha": run.sha,
            "job_workflow_ref": run.workflow_ref,
            "job_workflow_sha": run.sha,
            "runner_environment": "github-hosted",
        }
        return claims if run.world.options.enterprise else claims | {"check_run_id": str(self.id)}

    def oidc_token(
        self, audience: str | None, *, key: rsa.RSAPrivateKey | None = None, **altered: Any
    ) -> str:
        """Signs this job's claims. An altered claim of None is left out."""
        world = self.run.world
        now = int(world.now())
        standard = {
            "iss": world.issuer,
            "aud": audience or f"{world.url}/{self.run.repo.owner.login}",
            "jti": str(uuid.UUID(world.sign(f"jti {world.next_id()}")[:32])),
            "iat": now,
            "nbf": now - 300,
            "exp": now + int(world.options.oidc_token_seconds),
        }
        claims = {k: v for k, v in (self.claims() | standard | altered).items() if v is not None}
        return jwt.encode(claims, key or world.oidc_key, "RS256", headers={"kid": OIDC_KEY_ID})


_CLAIMS_IN_ENVIRONMENT = (
    *("repository", "repository_id", "repository_owner", "repository_owner_id", "actor", "actor_id"),
    *("run_id", "run_number", "run_attempt", "event_name", "workflow", "workflow_ref", "workflow_sha"),
    *("sha", "ref", "ref_type", "head_ref", "base_ref"),
)


class WorldWithActions(World):
    """Adds workflow runs, and the comments that can start them, to the world."""

    @cached_property
    def runs(self) -> dict[int, Run]:
        return {}

    def start_job(
        self,
        repo: StoredRepository | None = None,
        *,
        event: str | None = None,
        ref: str | None = None,
        pull: PullRequest | None = None,
        triggered_by: Run | None = None,
        actor: str | None = None,
        workflow: str = ".github/workflows/ci.yml",
        name: str = "build",
        permissions: Permissions | None = None,
    ) -> Job:
        """Starts a run with one running job. `ref` is a branch's name or a full ref."""
        repo = repo or (pull.repository if pull else triggered_by.repo if triggered_by else self.repo)
        event = event or ("pull_request" if pull else "workflow_run" if triggered_by else "push")
        on_pull = (pull or self.open_pull(repo)) if event.startswith("pull_request") else None
        if on_pull and event != "pull_request_target":
            ref = f"refs/pull/{on_pull.number}/merge"
        ref = ref or repo.default_branch
        ref = ref if ref.startswith("refs/") else f"refs/heads/{ref}"
        if ref not in repo.refs:
            repo.refs[ref] = repo.head
        sha = repo.refs[ref].sha
        run = Run(
            world=self,
            id=self.next_id(),
            number=len(self.runs) + 1,
            repo=repo,
            event=event,
            ref=ref,
            sha=sha,
            head_sha=on_pull.head_sha if on_pull else sha,
            head_branch=on_pull.branch if on_pull else ref.split("/", 2)[2],
            head_repository=on_pull.head_repository if on_pull else repo,
            actor=self.account(actor or (pull.issue.creator.login if pull else "octocat")),
            workflow=workflow,
            created_at=self.now(),
            pull=on_pull or pull,
            triggered_by=triggered_by,
        )
        self.runs[run.id] = run
        return run.add_job(name, permissions)

    def comment_on(self, pull: PullRequest, author: str, body: str) -> Job:
        """Adds a comment, and starts the run that a workflow with `on: issue_comment` would have for it."""
        comment = Comment(self.next_id(), self.account(author), self.now(), body)
        pull.issue.comments.append(comment)
        job = self.start_job(
            event="issue_comment", pull=pull, actor=author, workflow=".github/workflows/comment.yml"
        )
        job.run.comment = comment
        return job
