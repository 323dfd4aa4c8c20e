"""The second pass: reads one job's keys into a `JobSpec`, and refuses keys that make no sense together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runferry.model.common.expressions import EXPRESSION, look_up
from runferry.model.common.globs import is_s3
from runferry.model.common.wording import Problems, quoted
from runferry.model.common.yaml import Located, Scalar, Table, to_data
from runferry.model.data.plan import JobSpec, ManifestBody, RunBody, ScriptBody, Settings, TextFile
from runferry.model.runfile.keys import matrix
from runferry.model.runfile.keys.defaults import with_defaults
from runferry.model.runfile.keys.environment import refuse_clashes
from runferry.model.runfile.keys.handover import Placeholders
from runferry.model.runfile.keys.job import BODIES, JOB, why_no_effect
from runferry.model.runfile.outline import Outline
from runferry.model.runfile.syntax.scope import VALUE_SIZE, Scope
from runferry.model.runfile.syntax.shapes import BadValueError


def read_job(
    job: Outline, defaults: Table | None, scope: Scope, environment: Mapping[str, str], settings: Settings
) -> JobSpec:
    at = job.definition.key
    scope = replace(scope, outputs=Placeholders(job.id, job.definition.needs))
    table = with_defaults(job.definition.table, defaults, scope)
    problems = Problems()
    with problems:
        JOB.check_keys(table, job.key)
        _check_combination(table, at)  # Not after an unknown key, which may be the missing one, misspelt.
    with problems:
        fields = JOB.read(JOB.known(table), scope, job.key)
    problems.raise_any()
    fields |= fields.pop("if", {})
    fields |= {
        "id": job.id,
        "key": job.key,
        "name": job.name,
        "slug": job.slug,
        "where": at.where,
        "needs": job.definition.needs,
        "workspace": job.definition.workspace,
        "continues": job.continues,
        "awaited": {placeholder: lookup for lookup, placeholder in scope.outputs.items()},
        "published": settings.publish.files if settings.publish else (),
        "matrix": {key: to_data(value) for key, value in job.combination.values.items()},
        "secrets": tuple(dict.fromkeys(fields.get("secrets", ()))),
    }
    if targets := list(dict.fromkeys(fields.pop("target", ()))):
        fields |= {"target": targets[0], "other_targets": targets[1:]}
    if fields.get("manifest"):
        fields["checkout"] = None
    try:
        fields["body"] = _body(fields, scope)
        fields["env"] = _environment(fields, scope, environment)
        spec = JobSpec(**fields)
        _check_values(spec)
    except BadValueError as problem:
        raise at.error(f"the job {quoted(job.name)} {problem}.") from None
    repeated = (*spec.env.values(), *spec.needs, *spec.published)
    scope.budget.spend(VALUE_SIZE * len(repeated) + sum(map(len, repeated)), at)
    return spec


def _check_combination(table: Table, at: Scalar) -> None:
    keys = table.keys
    bodies = [key for key in keys if key in BODIES]
    if len(bodies) != 1:
        found = " and ".join(map(quoted, bodies)) or "none"
        raise (keys[bodies[1]] if bodies else at).error(
            f"a job needs exactly one of 'run', 'script' and 'manifest'; {quoted(at.text)} has {found}."
        )
    problems = Problems()
    for name, key in keys.items():
        if why := why_no_effect(name, keys):
            problems.add(key.error(f"'{name}' has no effect {why}."))
    problems.raise_any()


def _body(fields: dict[str, Any], scope: Scope) -> RunBody | ScriptBody | ManifestBody:
    """Each model takes its own fields, and ignores the others."""
    if text := fields.get("run"):
        return RunBody(text=text, **fields)
    if file := fields.get("script"):
        return ScriptBody(**dict(file), **fields)
    if file := fields.get("manifest"):
        return ManifestBody(**dict(file), **fields, lookups=_manifest_lookups(file, scope))
    raise BadValueError("has nothing to run: its matrix values name no file")


def _environment(fields: dict[str, Any], scope: Scope, shared: Mapping[str, str]) -> dict[str, str]:
    own = {**shared, **fields.get("env", {})}
    of_matrix = matrix.variables(scope.matrix)
    refuse_clashes(own, fields["secrets"], of_matrix)
    return {**own, **of_matrix, "RUNFERRY_JOB_ID": fields["id"]}


def _check_values(spec: JobSpec) -> None:
    if spec.condition == "failure" and not spec.needs:
        raise BadValueError("has 'if: failure' but no 'needs', so it would never run")
    if spec.manifest and spec.other_targets:
        raise BadValueError("is a manifest, which cannot wait for a go-ahead, so it takes only one target")
    if spec.reuse and spec.checkout and spec.checkout.fetch_depth != 1:
        raise BadValueError("fetches history, which 'reuse' does not compare. Write 'reuse: false'")
    destinations = [mount.destination for mount in spec.mounts]
    if len(set(destinations)) < len(destinations):
        raise BadValueError("has two mounts with the same destination")
    for place in (*spec.evidence, *spec.artifacts) if spec.manifest else ():
        if not is_s3(place):
            raise BadValueError(
                f"is a manifest, so it has no workspace in which to find {quoted(place)}. "
                "Name the s3:// prefix that it uploads to, or for tests write 'tests: {log: true}'"
            )


def _manifest_lookups(manifest: TextFile, scope: Scope) -> dict[str, str]:
    """Only the names that the manifest uses, since each job's are stored."""
    lookups = {}
    text, line, counted = manifest.text, 1, 0
    for match in EXPRESSION.finditer(text):
        name = match[1].strip()
        line += text.count("\n", counted, match.start())
        counted = match.start()
        at = Located(manifest.path, line)
        before = text[max(0, counted - 200) : counted].rpartition("\n")[2]
        # What may be a comment is judged when the manifest is parsed.
        if name not in lookups and (name in scope.values or "#" not in before):
            lookups[name] = look_up(name, scope.values, at.where, scope.reasons)
            scope.budget.spend(len(lookups[name]), at)
        scope.budget.spend(VALUE_SIZE, at)
    return lookups
