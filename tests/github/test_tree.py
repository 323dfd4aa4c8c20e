"""What `reuse` learns of a commit, read by real git."""

import subprocess

import pytest

from runferry.github.source.git import Git
from runferry.github.source.mirrors import read_tree
from tests.support.replies import a_request

LINKS = {
    "solver/check.sh": "../common/check.sh",
    "chain/first": "../chain2/second",
    "chain2/second": "../common",
    "through/file": "../chain2/second/check.sh",
    "odd/outside": "/usr/bin/python3",
    "odd/loop": "loop",
    "up/again": "../chain2/second/../README",
    "linked": "common",
}
FILES = [
    "README",
    ".gitattributes",
    "common/.gitattributes",
    "common/check.sh",
    "common/é x",
    "other/.gitattributes",
]
COMMON = {".gitattributes", "common/.gitattributes", "common/check.sh"}


async def tree_of(folder, files, links):
    for path in [*files, *links]:
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).symlink_to(links[path]) if path in links else (folder / path).write_bytes(files[path])
    script = (
        "git init -q && git add -A && git -c user.name=t -c user.email=t@t commit -qm t && git rev-parse HEAD"
    )
    sha = subprocess.check_output(script, shell=True, cwd=folder, text=True).strip()
    return await read_tree(Git(0), folder / ".git", a_request([]).origin.model_copy(update={"sha": sha}))


async def test_paths_cover_what_their_links_lead_to_and_the_attributes_above(tmp_path):
    tree = await tree_of(tmp_path, dict.fromkeys(FILES, b""), LINKS)
    expected = {
        "solver/*.sh": COMMON | {"solver/check.sh"},
        "chain": COMMON | {"chain/first", "chain2/second", "common/é x"},
        "through": COMMON | {"through/file", "chain2/second", "common/é x"},
        "linked/*.sh": COMMON | {"linked", "common/é x"},
        "odd": {".gitattributes", "odd/outside", "odd/loop"},
        "up": {*FILES, *LINKS},
    }
    assert {glob: {entry.path for entry in tree.covering([glob])} for glob in expected} == expected
    assert (tree.links, tree.variables) == (LINKS, {})
    assert tree.matching(["linked/*.sh"]) and not tree.matching(["**/*.misspelt"])


@pytest.mark.parametrize("around", [b"", b"\0\xff"], ids=["text", "binary"])
async def test_each_file_tells_which_variables_of_the_run_it_names(tmp_path, around):
    text = b"$GITHUB_REF_NAME ${GITHUB_SHA}\nenviron['GITHUB_REF'] MY_GITHUB_ACTOR $GITHUB_OUTPUT"
    tree = await tree_of(tmp_path, {"ci/é:a.sh": around + text + around, "plain": b""}, {})
    assert tree.variables == {"ci/é:a.sh": {"GITHUB_REF_NAME", "GITHUB_SHA", "GITHUB_REF"}}
