"""docs/log-events.md lists exactly the events that the source writes, with their levels and fields."""

import ast
import re
from collections import defaultdict

from tests.support.lab import ROOT

LEVELS = {"debug": "debug", "info": "info", "warning": "warning", "error": "error", "exception": "error"}
EVENT = re.compile(r"[a-z_]+\.[a-z_]+")
BOUND = {  # the fields that come with a logger, by how it was got
    r"\.log\((\w+\.)*_?job\)$": {"(job)"},
    r"\.log\((\w+\.)*(_?request|row)\)$|^request_log$": {"(request)"},
    r"^(self|posted)\.log$|^deployment_log$": {"repository", "deployment"},
    r"^bound_log or ": {"(job)", "(request)", "repository", "deployment"},
    r"^(log|structlog\.get_logger\(\))$": set(),
}
SPREAD = {
    "_who(origin)": {"actor", "ref", "run"},
    "self._fields": {"service", "target", "repository", "installation"},
}


def log_calls():
    for path in (ROOT / "agent").rglob("*.py"):
        if re.search(r"structlog|\.log\(", text := path.read_text()):
            for node in ast.walk(ast.parse(text)):
                is_call = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in LEVELS
                if is_call and "log" in ast.unparse(node.func.value):
                    yield node


def fields_of(call):
    logger = ast.unparse(call.func.value)
    bound = [fields for pattern, fields in BOUND.items() if re.search(pattern, logger)]
    assert bound, f"add {logger} to BOUND"
    fields = bound[0] | ({"exception"} if call.func.attr == "exception" else set())
    for keyword in call.keywords:
        name = keyword.arg and keyword.arg.replace("exc_info", "exception")
        fields |= {name} if name else SPREAD[ast.unparse(keyword.value)]
    return fields


def in_source():
    events = defaultdict(lambda: (set(), set()))
    for call in log_calls():
        name = getattr(call.args[0], "value", None)
        assert isinstance(name, str) and EVENT.fullmatch(name), (
            f"not a noun.verb literal: {ast.unparse(call)}"
        )
        events[name][0].add(LEVELS[call.func.attr])
        events[name][1].update(fields_of(call))
    return dict(events)


def test_the_list_is_true():
    rows = re.findall(r"^\| `(\w+\.\w+)` \|(.*?)\|(.*?)\|", (ROOT / "docs/log-events.md").read_text(), re.M)

    listed = {name: tuple(set(re.findall(r"[\w()]+", cell)) for cell in cells) for name, *cells in rows}

    assert listed == in_source()


def test_events_about_a_job_or_request_say_which():
    for name, (_, fields) in in_source().items():
        if name.startswith("job."):
            assert "(job)" in fields and "(request)" not in fields, name
        if name.startswith("request."):
            assert fields & {"(request)", "deployment"}, name
