"""Every link of the manual leads somewhere, and the code that it names exists."""

import ast
import re
from functools import cache

import pytest

from tests.support.lab import ROOT

SOURCE = ROOT / "agent/runferry"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# Installed copies of earlier releases go on pointing to these.
RELEASED = [
    "config.md",
    "operations.md",
    "protocol.md",
    "results.md",
    "security.md#run-jobs-as-another-unix-user",
]


@cache
def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def leads_somewhere(link, page):
    path, _, fragment = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and fragment):
        return target.exists()
    return fragment in map(anchor, re.findall(r"^#+ (.*)", prose_of(target), re.M))


def links_of(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]


def test_every_link_and_anchor_works():
    links = [(page, link) for page in PAGES for link in links_of(page)]
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_every_page_and_section_that_the_product_names_exists():
    files = [ROOT / "action.yml", ROOT / "config.toml", *ROOT.glob("examples/**/*"), *SOURCE.rglob("*")]
    text = "".join(
        file.read_text() for file in files if file.suffix in (".py", ".sh", ".yml", ".toml", ".service")
    )
    named = re.findall(r"\bdocs/([\w/-]+\.md(?:#[\w-]+)?)", text)
    named += [
        f"{page}#{anchor(title)}" for title, page in re.findall(r'"([^"\n]+)" in docs/(\S+?\.md)', text)
    ]
    assert named
    assert [
        link for link in named + RELEASED if not leads_somewhere(f"docs/{link}", ROOT / "README.md")
    ] == []


def defines(path, dotted_name):
    body = ast.parse(path.read_text()).body if dotted_name else []
    for name in filter(None, dotted_name.split(".")):
        body = next((node.body for node in body if getattr(node, "name", None) == name), None)
        if body is None:
            return False
    return True


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/contributing/*.md")), ids=lambda page: page.name)
def test_each_file_and_function_that_contributors_are_shown_exists(page):
    named = re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|sh))?)(?::([\w.]+))?`", prose_of(page))
    places = [
        ((ROOT if path.startswith(("tests/", "agent/")) else SOURCE) / path, name) for path, name in named
    ]
    assert places
    assert [f"{path}:{name}" for path, name in places if not (path.exists() and defines(path, name))] == []
