"""The source is easy to find one's way in: a class's name leads to one place, and no folder is crowded."""

import ast
from collections import Counter, defaultdict

from tests.support.lab import ROOT

SOURCE = ROOT / "agent" / "runferry"
SHARED = {"Job": ["model/data/state.py", "sandbox/workflows.py"]}  # GitHub's own word for a workflow's job

MAX_MODULES = 15


def test_no_two_classes_have_the_same_name():
    places = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path.relative_to(SOURCE).as_posix())

    assert {name: files for name, files in places.items() if len(files) > 1} == SHARED


def test_no_folder_but_that_of_the_commands_is_crowded():
    modules = Counter(path.parent for path in SOURCE.rglob("*.py") if path.name != "__init__.py")

    assert [folder for folder, count in modules.items() if count > MAX_MODULES] == [SOURCE / "cli"]
