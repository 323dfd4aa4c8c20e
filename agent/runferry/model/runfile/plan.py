"""Expands a run file to a plan. The daemon calls this on whatever it is sent: only InputError comes out."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from runferry.errors import InputError
from runferry.model.common.files import clean_text
from runferry.model.common.wording import Problems, quoted, suggestion
from runferry.model.common.yaml import MAX_BYTES, NOT_TEXT, Located, Table, read_documents
from runferry.model.data.plan import CACHE_PLACEHOLDER, JobSpec, Plan, Settings
from runferry.model.data.submission import Submission
from runferry.model.runfile.job import read_job
from runferry.model.runfile.keys.allocations import join_allocations, read_allocations
from runferry.model.runfile.keys.conditions import strip_left_out
from runferry.model.runfile.keys.defaults import DEFAULTS
from runferry.model.runfile.keys.environment import env_value, passed_name, request_environment
from runferry.model.runfile.keys.handover import flag_givers
from runferry.model.runfile.keys.request import ANCHOR_KEY, RUN_FILE, VARS
from runferry.model.runfile.keys.workspaces import join_workspaces
from runferry.model.runfile.naming import MAX_NAME, shortened, with_suffix
from runferry.model.runfile.outline import Outline, outline_jobs, select
from runferry.model.runfile.syntax.scope import ExpansionLimit, FileReader, Scope
from runferry.model.runfile.syntax.shapes import CONTROL_CHARACTER, BadValueError, only_keys, table_node

MAX_VARS = 200


def make_plan(submission: Submission, github: Mapping[str, str]) -> Plan:
    """`github` is `Origin.context()`."""
    files = submission.files
    if submission.file not in files:
        raise InputError(f"The request lacks its run file, {quoted(submission.file)}.")

    def read_file(path: str, at: Located) -> str:
        if path not in files:
            raise at.error(f"{quoted(path)} is not among the files that were sent with the request.")
        return files[path]

    return plan_with(read_file, submission, github)


def plan_with(read_file: FileReader, submission: Submission, github: Mapping[str, str]) -> Plan:
    """Of `submission.files`, this takes only the run file. The others come from `read_file`."""
    file = submission.file
    if CONTROL_CHARACTER.search(file) or NOT_TEXT.search(file) or not 0 < len(file) <= 1024:
        raise InputError(f"The run file's name must be one line of UTF-8 text, but is {quoted(file)}.")
    texts = {file: _checked(submission.files[file], file)}

    def read_once(path: str, at: Located) -> str:
        if path not in texts:
            texts[path] = _checked(read_file(path, at), path)
        return texts[path]

    problems = Problems()
    scope = Scope(read_once, ExpansionLimit(), {f"github.{name}": value for name, value in github.items()})
    with problems:  # An error that ends this block would only cause further ones in what follows it.
        top = _top(texts[file], file, problems)
        declared = VARS.read(top.entries["vars"], scope, "vars") if "vars" in top.entries else {}
        variables = _overridden(declared, submission.vars, top)
        scope = replace(scope, values={**scope.values, **{f"vars.{k}": v for k, v in variables.items()}})
        settings = Settings(name="")
        with problems:
            settings = _settings(top, scope, variables, submission.name_suffix)
        defaults = _defaults(top, problems)
        outlines = outline_jobs(top.entries["jobs"], scope, submission.id, problems)
        environment = request_environment(variables, github)
        jobs = _jobs(outlines, submission.only, defaults, environment, settings)
        jobs = join_allocations(jobs, read_allocations(top.entries.get("allocations"), defaults, scope))
        if "vars" in top.entries:
            _refuse_strays(submission.vars, declared, list(texts.values()), top.keys["vars"])
    problems.raise_any()
    return Plan(settings=settings, jobs=flag_givers(join_workspaces(strip_left_out(jobs))))


def _checked(text: str, path: str) -> str:
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_BYTES // 1024} KiB.")
    text = clean_text(text, path)
    if NOT_TEXT.search(text):
        raise InputError(f"{path}: has half a surrogate pair, which is not text.")
    return text


def _top(text: str, file: str, problems: Problems) -> Table:
    documents = read_documents(text, file)
    if not documents:
        raise InputError(f"{file}:1: the run file is empty. It needs 'jobs'.")
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here, but a run file is one document.")
    name = PurePosixPath(file).name
    top = table_node(documents[0], name)
    top = only_keys(top, [key for key in top.keys if not ANCHOR_KEY.match(key)])
    with problems:
        RUN_FILE.check_keys(top, name)
    if "jobs" not in top.keys or "on" in top.keys:  # Another kind of file has nothing more worth reporting.
        problems.raise_any()
    return RUN_FILE.known(top)


def _defaults(top: Table, problems: Problems) -> Table | None:
    if "defaults" not in top.entries:
        return None
    table = table_node(top.entries["defaults"], "defaults")
    with problems:
        DEFAULTS.check_keys(table, "defaults")
    return DEFAULTS.known(table)


def _overridden(defaults: dict[str, str], given: Mapping[str, str], top: Table) -> dict[str, str]:
    if len(defaults.keys() | given.keys()) > MAX_VARS:
        raise top.error(f"there are more vars than the limit of {MAX_VARS}.")
    for name, value in given.items():
        try:
            passed_name(name)
            env_value(value)
        except BadValueError as problem:
            raise InputError(f"{top.file}: --var {quoted(name)} {problem}.") from None
    return {**defaults, **given}


def _refuse_strays(
    given: Mapping[str, str], defaults: Mapping[str, str], texts: list[str], at: Located
) -> None:
    """Refuse a `--var` that nothing uses. A misspelt IMGAE would test the default image, and report green for it."""
    strays = given.keys() - defaults.keys()
    for text in texts if strays else []:
        strays -= set(re.findall(r"\w+", text))
    if strays:
        name = min(strays)
        raise at.error(
            f"--var {quoted(name)} is not under 'vars', and nothing uses it.{suggestion(name, defaults)} "
            "If it is meant, give it a default there."
        )


def _settings(top: Table, scope: Scope, variables: dict[str, str], suffix: str) -> Settings:
    fields = RUN_FILE.read(top, scope, top.file)
    del fields["jobs"]
    fields.pop("defaults", None)
    fields.pop("allocations", None)
    name = fields.get("name", PurePosixPath(top.file).stem[:MAX_NAME] or "run")
    name = fields["name"] = shortened(with_suffix(name, suffix))
    if group := fields.get("concurrency"):  # or one use of the run file would cancel the other
        fields["concurrency"] = with_suffix(group, suffix)
    if (badge := fields.get("badge")) and not badge.label:
        fields["badge"] = badge.model_copy(update={"label": name})
    if "publish" in fields and "publish" in fields.get("on_success", {}):
        raise top.keys["publish"].error("'publish' stands both here and under 'on-success'. Keep one.")
    fields |= fields.pop("on_success", {}) | fields.pop("on_failure", {}) | {"vars": variables}
    return Settings(**fields)


def _jobs(
    outlines: list[Outline],
    only: Sequence[str],
    defaults: Table | None,
    environment: Mapping[str, str],
    settings: Settings,
) -> list[JobSpec]:
    """Jobs that `only` leaves out are still checked, but their files are not read."""
    chosen = select(outlines, only) if outlines else set()
    by_key: dict[str, list[Outline]] = {}
    for job in outlines:
        by_key.setdefault(job.key, []).append(job)

    def read_matrix(jobs: list[Outline]) -> Iterator[JobSpec]:
        """Its jobs tend to repeat one error, so they have a count of their own and hide no other job's."""
        problems = Problems()
        ids, reasons = _needed_ids({key: by_key[key] for key in jobs[0].definition.needs if key in by_key})
        for job in jobs:
            scope = job.scope.knowing(ids).knowing({"job.id": job.id, "job.name": job.name})
            scope = scope.knowing({"job.cache": CACHE_PLACEHOLDER})
            scope = replace(scope, reasons={**reasons, **scope.reasons})
            if job.id not in chosen:
                scope = replace(scope, read_file=lambda path, at: "")
            with problems:
                yield read_job(job, defaults, scope, environment, settings)
        problems.raise_any()

    specs: list[JobSpec] = []
    problems = Problems()
    for jobs in by_key.values():
        with problems:
            specs += [spec for spec in read_matrix(jobs) if spec.id in chosen]
    problems.raise_any()
    return specs


def _needed_ids(needed: Mapping[str, list[Outline]]) -> tuple[dict[str, str], dict[str, str]]:
    """The values of `needs.KEY.id`, and the reason for each that has none."""
    ids, reasons = {}, {}
    for key, jobs in needed.items():
        if len(jobs) == 1:
            ids[f"needs.{key}.id"] = jobs[0].id
        else:
            reasons[f"needs.{key}.id"] = (
                f"has no single value: {quoted(key)} is a matrix of {len(jobs)} jobs."
            )
    return ids, reasons


def assign_targets(plan: Plan, allowed: Collection[str], default: str | None = None) -> Plan:
    """Fill in a target that was left out, with the default or the only one. Refuse any that is not allowed."""
    jobs, problems = [], Problems()
    for job in plan.jobs:
        with problems:
            jobs.append(_assigned(job.on(default) if default and not job.target else job, allowed))
    problems.raise_any()
    return plan.model_copy(update={"jobs": tuple(jobs)})


def _assigned(job: JobSpec, allowed: Collection[str]) -> JobSpec:
    forbidden = [name for name in job.targets if name not in allowed]
    if job.target and not forbidden:
        return job
    names = sorted(set(allowed))
    # A job that is left out never runs, so any target will do.
    if names and (job.left_out or (job.target is None and len(names) == 1)):
        return job.model_copy(update={"target": names[0], "other_targets": ()})
    problem = f"cannot use the target {quoted(forbidden[0])}" if forbidden else "needs a 'target'"
    choices = f"Its choices of targets: {', '.join(names)}." if names else "No targets are configured for it."
    raise InputError(f"{job.where}: {target_owner(job)} {problem}. {choices}")


def target_owner(job: JobSpec) -> str:
    """For messages. A step's target is its allocation's, and cannot be written on the job."""
    return (
        f"the allocation {quoted(job.allocation.name)}" if job.allocation else f"the job {quoted(job.name)}"
    )
