"""Establishes where a request came from, by GitHub's word alone. The payload's word counts for nothing."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from runferry.errors import InputError, UnavailableError
from runferry.github.api import Api, Params, parse_time
from runferry.github.transport import API_HEADERS, RejectedError
from runferry.model.common.base import Clock, Json
from runferry.model.config.policy import RepoConfig
from runferry.model.data.origin import ACTIONS_BOT, MANUAL, Origin, Repository
from runferry.model.protocol.payload import Envelope
from runferry.trust.oidc import Claims, Verifier, issuer_of
from runferry.trust.policy import WORKFLOW_RUN, Trigger, check_event

PULL_REF = re.compile(r"refs/pull/(\d+)/merge")
NOT_IN_A_REF = re.compile(r"[\s~^:?*\[\\]|\.\.|@\{")  # git would read these as `main~3` and the like


@dataclass(frozen=True)
class Identity:
    """Who made a request, and for a `workflow_run`, the run behind it."""

    origin: Origin
    trigger: Trigger | None = None


class Authenticator:
    """Finds the identity behind a deployment: from its OIDC token, or from the person who created it."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api = api
        self._verifier = Verifier(issuer_of(api.config), self._fetch_public, clock)

    async def identify(
        self, repository: Repository, deployment: Json, envelope: Envelope, section: RepoConfig
    ) -> Identity:
        creator = deployment.get("creator") or {}  # a deleted account leaves none
        if envelope.token is None:
            if creator.get("type") != "User":
                raise InputError(
                    "token: the request has none. Give the workflow `permissions: id-token: write`"
                )
            if not any(MANUAL in (policy.events or ()) for policy in section.all_policies()):
                check_event(section, MANUAL)  # refuses it before it costs a call
            return Identity(await self._person(repository, deployment, creator["login"]))
        created_at = parse_time(deployment["created_at"])
        claims = await self._verifier.verify(envelope.token, envelope.audience, created_at)
        if claims.repository_id != repository.id:
            raise InputError("token: it was issued to another repository")
        if claims.sha != deployment["sha"]:
            raise InputError(f"token: it was issued for commit {claims.sha[:7]}, not the deployment's")
        if creator.get("login") not in (ACTIONS_BOT, claims.actor):
            raise InputError("token: the deployment was not made by its workflow. Post it with GITHUB_TOKEN")
        return await self._workflow(repository, claims, envelope.submission.triggering_run_id)

    async def _workflow(
        self, repository: Repository, claims: Claims, triggering_run_id: int | None
    ) -> Identity:
        pull = PULL_REF.fullmatch(claims.ref)
        run, trigger = None, None
        if pull or claims.event_name.startswith("pull_request"):
            run = await self._run(repository, claims.run_id)
        elif claims.event_name == WORKFLOW_RUN:
            if triggering_run_id is None:
                raise InputError("workflow_run: the request does not name the run that triggered it")
            run = await self._run(repository, triggering_run_id)
            trigger = Trigger(run["event"], run["path"])
        origin = Origin(
            repository=repository,
            sha=claims.sha,
            # The run's head, since the pull request's may have moved to a commit that this run never saw.
            head_sha=run["head_sha"] if run and pull else claims.sha,
            event=claims.event_name,
            workflow_job_id=claims.check_run_id,
            base_ref=claims.base_ref,
            head_ref=claims.head_ref,
            pull_request=int(pull[1]) if pull else None,
            fork=run is not None and (run.get("head_repository") or {}).get("id") != repository.id,
            **claims.model_dump(
                include={"ref", "actor", "run_id", "run_attempt", "run_number", "workflow", "workflow_ref"}
            ),
        )
        return Identity(origin, trigger)

    async def _run(self, repository: Repository, run_id: int) -> Json:
        run: Json | None = await look_up(self._api, repository, f"/actions/runs/{run_id}")
        if run is None:
            raise InputError(f"origin: {repository.name} has no workflow run {run_id}")
        return run

    async def _person(self, repository: Repository, deployment: Json, login: str) -> Origin:
        is_writer, ref = await asyncio.gather(
            can_write(self._api, repository, login),
            self._ref_of(repository, deployment["ref"], deployment["sha"]),
        )
        if not is_writer:
            raise InputError(f"manual: {login} has no write permission on {repository.name}")
        sha = deployment["sha"]
        return Origin(repository=repository, sha=sha, head_sha=sha, ref=ref, event=MANUAL, actor=login)

    async def _ref_of(self, repository: Repository, named: str, sha: str) -> str:
        """The branch or tag that points at the commit now, else the commit itself."""
        if sha.startswith(named):
            named = f"refs/heads/{repository.default_branch}"
        refs = [named] if named.startswith("refs/") else [f"refs/heads/{named}", f"refs/tags/{named}"]
        if NOT_IN_A_REF.search(named):
            return sha
        heads = await asyncio.gather(
            *(look_up(self._api, repository, f"/commits/{quote(ref)}") for ref in refs)
        )
        return next((ref for ref, head in zip(refs, heads, strict=True) if head and head["sha"] == sha), sha)

    async def _fetch_public(self, url: str) -> Any:
        try:
            response = await self._api.transport.send("GET", url, {"User-Agent": API_HEADERS["User-Agent"]})
            if response.status != 200:
                raise UnavailableError(f"{url} answered {response.status}")
            content = response.json()
        except UnavailableError as error:
            self._api.issuer_outage.failed(error, url)
            raise
        self._api.issuer_outage.worked(url)
        return content


async def look_up(api: Api, repository: Repository, path: str, params: Params | None = None) -> Any:
    """None if GitHub has nothing at that path."""
    try:
        return await api.get(repository, path, params)
    except RejectedError as error:
        if error.status in (404, 422):
            return None
        if error.status == 403:
            raise InputError(f"origin: the App lacks a permission to read {path}. {error}") from None
        raise


async def can_write(api: Api, repository: Repository, login: str) -> bool:
    access = await look_up(api, repository, f"/collaborators/{quote(login)}/permission")
    return access is not None and access["permission"] in ("write", "admin")
