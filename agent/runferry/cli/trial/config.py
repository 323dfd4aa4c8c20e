"""The sandbox and the daemon's config for one trial, fitted to its run file."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runferry.cli.options import with_targets
from runferry.cli.sandbox_config import REPOSITORY, make_config
from runferry.client.request.compose import Order
from runferry.errors import InputError
from runferry.model.common.globs import S3
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository, github_context
from runferry.model.data.plan import Plan
from runferry.model.data.state import Followup, Request
from runferry.model.data.submission import Submission
from runferry.model.runfile.files import draft_submission, read_files
from runferry.model.runfile.plan import make_plan
from runferry.sandbox.core import Sandbox
from runferry.sandbox.options import Options
from runferry.targets.interactive import with_shell
from runferry.trust.admission import Admission
from runferry.trust.planning import Checked, plan_checked

PLENTY = 10**9


def read_plan(order: Order, base: Config | None, default_target: str | None = None) -> Plan:
    """Without a config, every name is that of a local target."""
    github = github_context({})
    files = read_files(order.file, order.vars, order.only, github, order.root)
    plan = make_plan(draft_submission(order.file, files, order.vars, order.only), github)
    kinds = {target.kind for target in base.targets.values()} if base else set()
    for job in plan.jobs:
        if job.manifest and not job.left_out and "kubernetes" not in kinds:
            raise InputError(
                f"{job.where}: the job {job.name!r} is a manifest, which only Kubernetes can run. Give "
                '--config with a target of kind = "kubernetes", or see its objects with `runferry check`'
            )
    named = {name for job in plan.jobs for name in (*job.targets, default_target) if name}
    return with_targets(plan, base.targets if base else named or ["local"], default_target)


def new_sandbox() -> Sandbox:
    """A random App makes a random instance, so no daemon takes this one's jobs for its own."""
    generous = Options(
        requests_per_hour=PLENTY,
        workflow_requests_per_hour=PLENTY,
        rest_points_per_minute=PLENTY,
        cpu_seconds_per_minute=PLENTY,
    )
    return Sandbox(options=generous, app_id=PLENTY + secrets.randbelow(PLENTY))


def trial_config(
    sandbox: Sandbox, folder: Path, base: Config | None, plan: Plan, queue: str
) -> tuple[Config, str]:
    """Return the daemon's config for this plan, and its public sealing key."""
    used = {name for job in plan.jobs for name in job.targets}
    if base:  # so that only the targets in use are contacted
        targets = {name: target for name, target in base.targets.items() if name in used}
        base = base.model_copy(update={"targets": targets})
    publish = plan.settings.publish
    config, public_key = make_config(
        sandbox,
        folder,
        base,
        local_targets=used,
        destinations=[publish.to] if publish else [],
        s3_prefixes=set(_buckets(plan)),
    )
    github = config.github.model_copy(update={"queue": queue})
    # It lets a run file with `promote` in, and matches no image.
    policy = config.repos[REPOSITORY].model_copy(update={"promote": ("(nothing)",)})
    changes: dict[str, object] = {"github": github, "repos": {REPOSITORY: policy}}
    if storage := config.storage:  # so that a trial's retention cannot remove a live daemon's files
        changes["storage"] = storage.model_copy(update={"prefix": f"{storage.prefix}/try".lstrip("/")})
    return config.model_copy(update=changes), public_key


def _buckets(plan: Plan) -> Iterator[str]:
    places = list(plan.settings.publish.files if plan.settings.publish else ())
    for job in plan.jobs:
        places += [*job.artifacts, *job.evidence]
    return ("/".join(place.split("/")[:3]) for place in places if place.startswith(S3))


class TrialAdmission(Admission):
    """Applies `--target` and `--shell`, and leaves out the followups that would reach a real registry."""

    default_target: str | None = None
    shell_slug: str | None = None

    async def _plan(self, config: Config, submission: Submission, origin: Origin) -> Checked:
        checked = plan_checked(config, submission, origin, default_target=self.default_target)
        for job in checked.jobs:
            if job.spec.slug == self.shell_slug:
                job.spec = with_shell(job.spec)
        return checked

    async def admit(self, repository: Repository, deployment: dict[str, Any]) -> Request:
        request = await super().admit(repository, deployment)
        settings = request.intent.settings
        for name, asked in (("promote", settings.promote), ("bisect", settings.bisect)):
            if asked:
                request.followups[name] = Followup(
                    status="skipped", summary="A trial leaves registries alone"
                )
        settings = settings.model_copy(update={"promote": None, "bisect": None})
        request.intent = request.intent.model_copy(update={"settings": settings})
        return request
