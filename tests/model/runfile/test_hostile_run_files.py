"""Whatever a request holds, planning ends in a plan that can be stored, or in InputError."""

import contextlib
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runferry.errors import InputError
from runferry.model.data.plan import Plan
from runferry.model.runfile.keys.job import JOB
from runferry.model.runfile.keys.request import RUN_FILE
from tests.support.run_files import plan_of

SEEDED = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

WORDS = [
    *("", " ", "a", "b", "a.sub", "m.yml", "base.json", "/a:/b", "s3://bb/k", "1G", "5%", "higher", "always"),
    *("${{", "${{ matrix.n }}", "${{ matrix.n.n }}", "${{ vars.V }}", "${{ needs.a.id }}", "${{ date }}"),
    *("\0", "\ud800", "\n", "..", "é", "V", "9" * 5000, "nan", "K\u212a", "1\u212a"),
]
INNER_KEYS = ["n", "include", "exclude", "file", "files", "log", "when", "var", "image", "tags", "title", "V"]
INNER_KEYS += ["gates", "baseline", "label", "group", "promote", "issue", "bisect", "to", "folder", "<<", ""]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, True, False, 0, 1, -1, 0.5, 1e308]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER_KEYS), inner, max_size=3)
    ),
    max_leaves=5,
)
BODIES = st.sampled_from([{"run": "x", "image": "i"}, {"script": "a.sub"}, {"manifest": "m.yml"}, {}])
SYNTAX = [
    *"[]{},:-?#&*!|>'\"%@`\\\n\t \r",
    "\n  ",
    ": ",
    "- ",
    "---\n",
    "...\n",
    "&a ",
    "*a",
    "<<: ",
    "!!",
    "a",
]
SYNTAX += [
    "%YAML 1.1\n",
    "%TAG ! !\n",
    "\\x",
    "\\u",
    "|9",
    "%zz",
    "!<",
    "\ufeff",
    "\x85",
    "\u2028",
    "jobs:",
    "²",
]


def survives(text, **options):
    with contextlib.suppress(InputError):
        plan = plan_of(text, **options)
        assert plan.jobs
        assert Plan.model_validate_json(plan.model_dump_json()) == plan


@SEEDED
@given(BODIES, st.dictionaries(st.sampled_from(list(JOB.keys)), VALUES, max_size=2), st.none() | VALUES)
def test_any_values_in_a_job(body, keys, matrix_value):
    matrix = {} if matrix_value is None else {"matrix": {"n": [1], "include": {"n": matrix_value}}}
    survives(json.dumps({"vars": {"V": "v"}, "jobs": {"a": {"run": "x"}, "b": body | matrix | keys}}))


@SEEDED
@given(
    st.dictionaries(st.sampled_from(list(RUN_FILE.keys)), VALUES, max_size=1),
    st.dictionaries(st.sampled_from(["V", *WORDS]), st.sampled_from(WORDS), max_size=1),
    st.lists(st.sampled_from(WORDS), max_size=1),
)
def test_any_settings_vars_and_selection(top, vars, only):
    survives(json.dumps({"jobs": {"a": {"run": "x"}}} | top), vars=vars, only=only)


@SEEDED
@given(st.sampled_from(["", "jobs:\n  a:\n    run: "]), st.lists(st.sampled_from(SYNTAX), max_size=12))
def test_any_syntax(start, pieces):
    survives(start + "".join(pieces))
