"""The keys at the top of a run file, which concern the whole request."""

import re
from collections.abc import Callable

from runferry.model.common.expressions import DATE, OPENING
from runferry.model.common.from_actions import advice
from runferry.model.common.images import TAG
from runferry.model.common.wording import quoted, suggestion
from runferry.model.common.yaml import Node
from runferry.model.data.plan import Badge, Bisect, FailureIssue, Promote, Publish, When
from runferry.model.runfile.keys.allocations import ALLOCATION
from runferry.model.runfile.keys.defaults import DEFAULTS
from runferry.model.runfile.keys.environment import env_value, passed_name
from runferry.model.runfile.keys.job import JOB
from runferry.model.runfile.naming import MAX_NAME
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import (
    BOOLEAN,
    LINE,
    TEXT,
    BadValueError,
    Key,
    Section,
    Shape,
    choice,
    converted,
    many,
    mapping_or,
    matching,
    named,
    one_line,
    read_elsewhere,
    scalar_node,
    section,
    switch_or_section,
    up_to,
    whole_number,
)
from runferry.model.runfile.syntax.values import GLOB_OR_PREFIX, glob_list, inner_path

ANCHOR_KEY = re.compile(r"^(\.|x-)")  # such top-level keys are a place for YAML anchors, and are not read


def _read_var_name(node: Node, scope: Scope, key: str) -> str:
    name = scalar_node(node, key).text
    if OPENING in name:
        raise node.error(f"'{key}' takes the name of a var, such as IMAGE, not an expression.")
    if f"vars.{name}" not in scope.values:
        known = (known.removeprefix("vars.") for known in scope.values if known.startswith("vars."))
        raise node.error(
            f"'{key}' takes the name of a var, and {quoted(name)} is none.{suggestion(name, known)}"
        )
    return name


def _dated(check: Callable[[str], object]) -> Shape[str]:
    """`${{ date }}` is left for the daemon, so the value is checked with a date in its place."""

    def parse(text: str) -> str:
        example = text.replace(DATE, "2000-01-01")
        if OPENING in example:
            raise BadValueError("must not hold a further expression")
        check(example)
        return text

    line = one_line(parse)
    return Shape(lambda node, scope, key: line.read(node, scope.knowing({"date": DATE}), key), line.schema)


def _tag(text: str) -> str:
    if not re.fullmatch(TAG, text):
        raise BadValueError("must be an image tag (letters, digits, _, . and -)")
    return text


def _group(group: str, cancel_in_progress: bool = True) -> str:
    if not cancel_in_progress:
        raise BadValueError("always cancels the older request, so 'cancel-in-progress' cannot be false")
    return group


def _badge(label: str = "", **fields: When) -> Badge:
    """The planner fills an empty label with the request's name."""
    return Badge(label=label, **fields)


_VAR_NAME = Shape(_read_var_name, {"type": "string"})
_EVENT = matching("[a-z_]+", "an event's name, such as schedule")
_WHEN = Key(
    section(
        When,
        {
            "event": Key(many(_EVENT, may_be_empty=False), "Only for these events.", field="events"),
            "branch": Key(
                many(LINE, may_be_empty=False), "Only on these branches (globs).", field="branches"
            ),
            "var": Key(_VAR_NAME, "Only if the var of this name is true."),
        },
    ),
    "Limits this step. Every part that is given must hold.",
)
_IMAGE_VAR = Key(_VAR_NAME, "The name of the var that holds the image.", required=True)

_CONCURRENCY = mapping_or(
    up_to(255),
    section(
        _group,
        {
            "group": Key(up_to(255), "The group's name.", required=True),
            "cancel-in-progress": Key(BOOLEAN, "Always true."),
        },
    ),
)
_BADGE = switch_or_section(
    _badge, {"label": Key(up_to(MAX_NAME), "Default: the request's name."), "when": _WHEN}
)
_PUBLISH = section(
    Publish,
    {
        "files": Key(
            glob_list(GLOB_OR_PREFIX, may_be_empty=False), "Globs in the jobs' workspaces.", required=True
        ),
        "to": Key(LINE, "A destination that the operator has named.", required=True),
        "folder": Key(_dated(inner_path), "The folder there; may use ${{ date }}.", required=True),
        "when": _WHEN,
    },
)
_PROMOTE = section(
    Promote,
    {
        "image": _IMAGE_VAR,
        "tags": Key(
            many(_dated(_tag), may_be_empty=False), "Its new tags; may use ${{ date }}.", required=True
        ),
        "repository": Key(
            matching(
                r"([\w.-]+:\d+/)?[\w.-]+(/[\w.-]+)*", "a repository without a tag, such as ghcr.io/acme/jax"
            ),
            "Another repository of the same registry. Default: the image's own.",
        ),
        "when": _WHEN,
    },
)
_ISSUE = section(
    FailureIssue,
    {
        "title": Key(up_to(200), "The issue's title.", required=True),
        "label": Key(up_to(50), "The issue's label."),
        "when": _WHEN,
    },
)
_BISECT = section(
    Bisect,
    {
        "image": _IMAGE_VAR,
        "good": Key(one_line(_tag), "The last verified tag.", required=True),
        "tags": Key(LINE, "A glob for the dated tags to search.", required=True),
        "sources": Key(many(LINE), "Git checkouts in the image, whose commit ranges are reported."),
        "max-runs": Key(whole_number(1, 50), "The most runs to spend. Default: 10."),
        "when": _WHEN,
    },
)

VARS = named(converted(TEXT, env_value), passed_name)
_AS_DEFAULT_OR_NULL = {  # null takes a default back
    name: {
        "description": key.description,
        "anyOf": [{"$ref": f"#/properties/defaults/properties/{name}"}, {"type": "null"}],
    }
    for name, key in DEFAULTS.keys.items()
}
_JOB_SCHEMA = JOB.schema | {"properties": JOB.schema["properties"] | _AS_DEFAULT_OR_NULL}
_JOBS_SCHEMA = {"type": "object", "minProperties": 1, "additionalProperties": _JOB_SCHEMA}

RUN_FILE = Section(
    {
        "name": Key(up_to(MAX_NAME), "Names the summary check. Default: the file's name without its ending."),
        "vars": Key(read_elsewhere(VARS.schema), "Defaults, which --var overrides."),
        "concurrency": Key(_CONCURRENCY, "A newer request cancels older ones of this group."),
        "rerun": Key(
            choice("all", "failed"), "Which jobs run when the workflow run is attempted again. Default: all."
        ),
        "defaults": Key(read_elsewhere(DEFAULTS.schema), "Keys for every job. A job's own key wins."),
        "allocations": Key(
            read_elsewhere({"type": "object", "additionalProperties": ALLOCATION.schema}),
            "Nodes that several jobs share, so that they wait in Slurm's queue once.",
        ),
        "jobs": Key(
            read_elsewhere(_JOBS_SCHEMA), "The jobs, each under a key of your choice.", required=True
        ),
        "badge": Key(_BADGE, "Keep a badge at a stable address in storage."),
        "publish": Key(_PUBLISH, "Copy files to a destination, after failures too."),
        "on-success": Key(
            section(
                dict,
                {
                    "promote": Key(_PROMOTE, "Tag the image that was tested."),
                    "publish": Key(
                        converted(
                            _PUBLISH, lambda followup: followup.model_copy(update={"only_on_success": True})
                        ),
                        "Copy files to a destination.",
                    ),
                },
            ),
            "What follows a success.",
        ),
        "on-failure": Key(
            section(
                dict,
                {
                    "issue": Key(_ISSUE, "Keep one issue open while it fails."),
                    "bisect": Key(_BISECT, "Find the first bad image."),
                },
            ),
            "What follows a failure.",
        ),
    },
    hints={
        **advice("top"),
        "apiVersion": "This looks like a manifest. A run file names it under a job's 'manifest'.",
    },
)
