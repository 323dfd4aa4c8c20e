"""A job's `if`: an outcome of the jobs that it needs, or one lookup that can leave the job out."""

from collections.abc import Sequence
from typing import Any

from runferry.model.common.expressions import NAME, look_up, whole_expression
from runferry.model.common.yaml import Node
from runferry.model.data.plan import JobSpec, Lookup
from runferry.model.runfile.keys.workspaces import upstream_names
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import BadValueError, Shape, one_line, scalar_node

_OUTCOMES = {
    **{word + call: word for word in ("success", "failure", "always") for call in ("", "()")},
    "!cancelled()": "always",  # nothing starts after a cancel
}
# All that remains of a job that is left out. Promotion must know whether it would have run an image.
_KEPT = (
    "id",
    "key",
    "name",
    "slug",
    "where",
    "matrix",
    "needs",
    "workspace",
    "continues",
    "condition",
    "image",
)


def _literal(text: str) -> dict[str, Any]:
    if text.lower() in ("true", "false"):
        return {"left_out": "Its 'if' is false"} if text.lower() == "false" else {}
    if text not in _OUTCOMES:
        raise BadValueError(
            "must be success, failure or always, or one lookup such as ${{ vars.FULL }} or ${{ !vars.FULL }} "
            "(work other conditions out in the workflow, and pass the result as a var)"
        )
    return {"condition": _OUTCOMES[text]}


def _read(node: Node, scope: Scope, key: str) -> dict[str, Any]:
    """Return the fields of `JobSpec` that the `if` sets. As in Actions, the braces may be left out."""
    text = scalar_node(node, key).text.strip()
    text = whole_expression(text) or text
    if text in _OUTCOMES or text.lower() in ("true", "false"):
        return _literal(text)
    lookup = Lookup(name=text.removeprefix("!").strip(), negated=text.startswith("!"))
    if "." not in lookup.name or not NAME.fullmatch(lookup.name):
        return one_line(_literal).read(node, scope, key)
    if lookup.name in scope.outputs:
        look_up(lookup.name, scope.outputs, node.where)  # so that the job awaits it
        return {"awaited_if": lookup}
    if scope.matrix.get(lookup.name, node) is None:
        return {}  # Only other jobs of the matrix have this value, so the key counts as left out.
    value = look_up(lookup.name, scope.values, node.where, scope.reasons).strip()
    if value in _OUTCOMES:
        raise node.error(
            f"'if' looks up only true or false, but {lookup.name} is {value}. Write `if: {value}`."
        )
    try:
        return {"left_out": lookup.why_left_out(value)}
    except ValueError as problem:
        raise node.error(f"{problem}.") from None


CONDITION = Shape(
    _read,
    {"anyOf": [{"enum": [*_OUTCOMES, True, False]}, {"type": "string", "pattern": r"\$\{\{|\w\.\w"}]},
)


def strip_left_out(jobs: Sequence[JobSpec]) -> tuple[JobSpec, ...]:
    """Reduce the jobs that are sure to be skipped to their names, so that they ask nothing of the policy.

    These are the jobs whose `if` is false, and those downstream that run only after a success.
    """
    left_out = [job.name for job in jobs if job.left_out]
    upstream = upstream_names(jobs) if left_out else {}

    def stripped(job: JobSpec) -> JobSpec:
        reason = job.left_out
        if not reason and job.condition == "success":
            reason = next(
                (f"It needs {name}, which is skipped" for name in left_out if name in upstream[job.name]),
                None,
            )
        if not reason:
            return job
        kept = {field: getattr(job, field) for field in _KEPT}
        return JobSpec(**kept, body=job.manifest, checkout=None, left_out=reason)

    return tuple(map(stripped, jobs))
