"""A class's name leads to one place in the source."""

import ast
from collections import defaultdict

from tests.support.lab import ROOT

SOURCE = ROOT / "agent" / "runferry"
SHARED = {"Job": ["model/data/state.py", "sandbox/workflows.py"]}  # GitHub's own word for a workflow's job


def test_no_two_classes_have_the_same_name():
    places = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path.relative_to(SOURCE).as_posix())

    assert {name: files for name, files in places.items() if len(files) > 1} == SHARED
