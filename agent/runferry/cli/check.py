"""`runferry check`: what a run file would send to its targets, with nothing run and nothing contacted."""

import glob
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from runferry.cli.options import DefaultTarget, Only, TargetsConfig, Vars, parse_vars, with_targets
from runferry.cli.workflow_commands import disable_workflow_commands
from runferry.client.caller import find_root
from runferry.client.request.compose import path_in
from runferry.errors import InputError
from runferry.model.common.from_actions import advice
from runferry.model.common.images import registry_of
from runferry.model.common.wording import Problems
from runferry.model.config.load import load_config
from runferry.model.config.sections import KubernetesConfig, SlurmConfig, TargetConfig
from runferry.model.data.late_values import with_stand_ins
from runferry.model.data.marks import make_mark
from runferry.model.data.origin import github_context
from runferry.model.data.plan import JobSpec, Plan
from runferry.model.data.state import Demand
from runferry.model.protocol.payload import write_body
from runferry.model.rules import allocations
from runferry.model.runfile.files import draft_submission, read_files
from runferry.model.runfile.plan import make_plan
from runferry.results.metrics import check_baselines
from runferry.results.wording import plural
from runferry.targets.interface import Launch, Login
from runferry.targets.kinds import KINDS_WITH_ALLOCATIONS, kind_of
from runferry.targets.kubernetes.rendering.render import needed_allowances

PLACEHOLDER = "00000000"  # for the ids of the daemon and the request
HIDDEN = "***"
SHELL_VARIABLE = re.compile(r"\$\{?[A-Z_][A-Z0-9_]*\b\}?")
ASSUMED_SLURM = SlurmConfig(kind="slurm", workspace="/WORKSPACE")
ASSUMED_KUBERNETES = KubernetesConfig(kind="kubernetes", namespace="default")
ASSUMPTION = "No --config: assuming Slurm for run and script jobs, and Kubernetes for manifests."


@dataclass(frozen=True)
class Preview:
    """What one job would ask of one target, and the script or manifest that would be sent there."""

    spec: JobSpec
    kind: str
    demand: Demand
    notes: tuple[str, ...]
    text: str


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Run files.")],
    var: Vars = None,
    only: Only = None,
    config: TargetsConfig = None,
    target: DefaultTarget = None,
    full: Annotated[bool, typer.Option("--full", help="Also print the scripts that wrap each job.")] = False,
) -> None:
    """Validate run files, then print each job's sbatch command or Kubernetes objects.

    Runs nothing and contacts nothing. Exit codes: 0 all are valid, 2 one is not.

    Example: runferry check ci/nightly.yml --var IMAGE=ghcr.io/acme/jax:latest --config config.toml
    """
    targets = load_config(config, only_targets=True).targets if config else None
    variables, problems = parse_vars(var), Problems()
    for file in files:
        with problems:
            plan = _plan(file, variables, only or [])
            _show(file, plan if targets is None else with_targets(plan, targets, target), targets, full)
    problems.raise_any()


def _show(file: Path, plan: Plan, targets: Mapping[str, TargetConfig] | None, full: bool) -> None:
    previews, problems = [], Problems()
    for spec in [*_allocations(plan, targets), *(spec for spec in plan.jobs if not spec.left_out)]:
        with problems:
            variants = [spec.on(name) for name in spec.targets] if targets else [spec]
            previews += [_preview(each, targets) for each in variants]
    problems.raise_any()
    head = [f"{file} is valid: {plan.settings.name}, {plural(len(plan.jobs), 'job')}."]
    head += [ASSUMPTION] if targets is None else []
    skipped = [f"{spec.name} is skipped. {spec.left_out}." for spec in plan.jobs if spec.left_out]
    sections = [
        _commented([*head, "", *(_table(previews) if previews else ()), *skipped]),
        *(_section(preview, full) for preview in previews),
    ]
    print(disable_workflow_commands("\n\n".join(sections)))
    for warning in dict.fromkeys(_warnings(plan)):
        print(disable_workflow_commands(f"runferry: warning: {warning}"), file=sys.stderr)


def _plan(file: Path, variables: dict[str, str], only: list[str]) -> Plan:
    root, github = find_root(file), github_context(os.environ)
    name = path_in(root, file)
    submission = draft_submission(name, read_files(name, variables, only, github, root), variables, only)
    write_body(submission)  # refuses what is too large to be sent
    plan = make_plan(submission, github)
    check_baselines(plan)
    return plan


def _allocations(plan: Plan, targets: Mapping[str, TargetConfig] | None) -> list[JobSpec]:
    steps = {spec.allocation.name: spec for spec in reversed(plan.jobs) if spec.allocation}
    return [
        allocations.spec_of(spec, PLACEHOLDER)
        for spec in steps.values()
        if targets is None or targets[spec.target or ""].kind in KINDS_WITH_ALLOCATIONS
    ]


def _warnings(plan: Plan) -> Iterator[str]:
    """Habits that are valid, but do not do what they do elsewhere, such as `PATH: /opt/bin:$PATH`."""
    for spec in plan.jobs:
        commands = spec.run or spec.script
        for name, instead in advice("variables").items():
            is_read = commands and re.search(rf"\$\{{?{name}\b", commands.text)
            if is_read and name not in (*spec.env, *spec.secrets):
                yield f"{spec.where}: jobs do not get ${name}. {instead}"
        for name, value in spec.env.items():
            is_passed_in = plan.settings.vars.get(name) == value or name.startswith(("MATRIX_", "GITHUB_"))
            if not is_passed_in and (variable := SHELL_VARIABLE.search(value)):
                yield (
                    f"{spec.where}: {name} under 'env' holds {variable[0]}, which is not expanded there. "
                    f"If it should be, export {name} in the job's commands."
                )


def _preview(spec: JobSpec, targets: Mapping[str, TargetConfig] | None) -> Preview:
    unknown = [f"{name} is shown as 1, since it is not known yet." for name in spec.awaited.values()]
    spec, downloads = with_stand_ins(spec), [Path(f"{key}.tar.gz") for key in spec.download]
    source = Path("source.tar.gz") if spec.checkout else None
    mark = make_mark(PLACEHOLDER, spec.id, 1)
    launch = Launch(PLACEHOLDER, spec, mark, source, dict.fromkeys(spec.secrets, HIDDEN), downloads=downloads)
    target, notes = _assumed_target(launch) if targets is None else (targets[spec.target or ""], ())
    kind = kind_of(target)
    demand = kind.inspect(target, spec)
    logins = [Login(host, "operator", HIDDEN) for host in target.registries]
    if own := spec.credentials:
        host = own.registry or registry_of(next(iter(demand.images), ""))
        logins.append(Login(host, own.username, HIDDEN))
    text = kind.preview(target, replace(launch, logins=logins))
    return Preview(spec, target.kind, demand, (*unknown, *notes, *demand.notes), text)


def _assumed_target(launch: Launch) -> tuple[TargetConfig, tuple[str, ...]]:
    """With no operator's config at hand, what a manifest needs of it is a note, not a refusal."""
    if not launch.spec.manifest:
        return ASSUMED_SLURM, ()
    try:
        allow = needed_allowances(ASSUMED_KUBERNETES, launch)
    except InputError as error:
        raise InputError(f"{launch.spec.where}: {error}") from None
    notes = (f"Its target must have: allow = {json.dumps(allow)}",) if allow else ()
    return ASSUMED_KUBERNETES.model_copy(update={"allow": tuple(map(glob.escape, allow))}), notes


def _table(previews: list[Preview]) -> list[str]:
    rows = [("JOB", "TARGET", "KIND", "NODES", "GPUS", "MINUTES", "NEEDS")]
    for preview in previews:
        spec, demand = preview.spec, preview.demand
        nodes, gpus, minutes = (
            "?" if n is None else f"{n:g}" for n in (demand.nodes, demand.gpus, demand.minutes)
        )
        needs = ", ".join(spec.needs) + ("" if spec.condition == "success" else f" (if: {spec.condition})")
        rows.append((spec.name, spec.target or "-", preview.kind, nodes, gpus, minutes, needs))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def _section(preview: Preview, full: bool) -> str:
    head = _commented([f"==== {preview.spec.name} ({preview.spec.where})", *preview.notes])
    text = preview.text if full or preview.kind == "kubernetes" else preview.text.partition("\n# ---- ")[0]
    return f"{head}\n{text.rstrip()}"


def _commented(lines: list[str]) -> str:
    """As comments, so that the output for manifests is itself a manifest."""
    return "\n".join(f"# {line}".rstrip() for line in "\n".join(lines).split("\n"))
