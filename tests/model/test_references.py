"""Holds the reference pages, the sample config and the editors' schema to the readers."""

import json
import re
import typing
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
from pydantic import BaseModel

from runferry.model.common.yaml import read_documents, to_data
from runferry.model.config import sections
from runferry.model.config.load import load_config
from runferry.model.data.origin import PLACEHOLDERS
from tests.support.manual import names_in, rows_under
from tests.support.run_files import plan_of, refusal, with_job
from tests.support.schema import schema_text

ROOT = Path(__file__).parents[2]
RUN_FILE_PAGE = (ROOT / "docs/run-file.md").read_text()
CONFIG_PAGE = (ROOT / "docs/config.md").read_text()
SCHEMA = json.loads(files("runferry").joinpath("run-file.schema.json").read_text())
NAMED_FILES = ["multinode.sub", "te.yml", "scripts/multigpu.sh", "scripts/unittest.sh", "baselines/pax.json"]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def fits_schema(text):
    [document] = read_documents(text, "run.yml")
    return jsonschema.Draft7Validator(SCHEMA).is_valid(to_data(document))


def keys_in(schema, above=""):
    """Each key's dotted path, with its description."""
    if isinstance(schema, dict):
        for key, inner in schema.get("properties", {}).items():
            yield above + key, inner.get("description", "")
            yield from keys_in(inner, f"{above}{key}.")
        schema = [part for name, part in schema.items() if name != "properties"]
    for part in schema if isinstance(schema, list) else ():
        yield from keys_in(part, above)


def as_documented(path):
    """The page lists a key once, wherever it may stand."""
    return re.sub(r"^.*\.(?=when\b)|^(on-success|on-failure)\.", "", path).replace("defaults.", "jobs.")


KEY_TABLES = {
    "Key": "",
    "Key of a job": "jobs.",
    "Key of a gate": "jobs.metrics.gates.",
    "Key of an allocation": "allocations.",
}


def test_the_shipped_schema_is_the_parsers():
    assert json.loads(schema_text()) == SCHEMA, "see tests/support/schema.py"
    jsonschema.Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("text", examples(RUN_FILE_PAGE, "yaml"), ids=lambda text: text[:30])
def test_each_example_run_file_is_valid_for_parser_and_schema(text):
    assert plan_of(text, files={f"ci/{name}": "x" for name in NAMED_FILES}).jobs
    assert fits_schema(text)


@pytest.mark.parametrize(
    "keys",
    ["node: 2", "nodes: 0", "nodes: two", "if: maybe", "tests: {file: a}", "credentials: {}", "env: [a]"],
)
def test_the_schema_marks_what_the_parser_refuses(keys):
    text = with_job(f"run: make\nimage: jax\n{keys}")
    assert refusal(text)
    assert not fits_schema(text)


def test_the_tables_have_exactly_the_keys_of_a_run_file_with_their_defaults():
    rows = {
        above + key: row
        for heading, above in KEY_TABLES.items()
        for row in rows_under("run-file.md", heading)
        for key in names_in(row[0])
    }
    keys = {as_documented(path): description for path, description in keys_in(SCHEMA)}
    del keys["jobs.replace.file"]  # a form of a value, which the row of `replace` shows
    assert rows.keys() == keys.keys(), "docs/run-file.md needs a row for each key"
    for key, description in keys.items():
        if (default := re.search(r"Default: (\d+|true|false)\.", description)) and "allocations" not in key:
            assert rows[key][1].strip("`") == default[1], key


def test_every_lookup_of_github_is_documented():
    [row] = [row for row in rows_under("run-file.md", "Name") if row[0] == "`github.X`"]
    assert set(names_in(row[1])) == set(PLACEHOLDERS)


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def documented_under(heading):
    """The keys in the first column of the table under a heading, each with its default."""
    [text] = re.findall(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", CONFIG_PAGE, re.DOTALL | re.MULTILINE)
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.MULTILINE)
    return {key: default.strip("`") for keys, default in rows for key in re.findall(r"`(\w+)`", keys)}


SECTIONS = [(sections.Config, "Top level")] + [
    (section, name)
    for name, field in sections.Config.model_fields.items()
    for section in sections_in(field.annotation)
]


@pytest.mark.parametrize(("section", "heading"), SECTIONS, ids=[section.__name__ for section, _ in SECTIONS])
def test_every_key_of_the_config_is_documented_with_its_default(section, heading):
    fields = {
        name: field for name, field in section.model_fields.items() if not any(sections_in(field.annotation))
    }
    documented = documented_under(heading)
    if "kind" in fields:
        documented |= documented_under(*typing.get_args(fields["kind"].annotation))
    assert documented.keys() == fields.keys(), "docs/config.md needs a row for each key"
    for name, field in fields.items():
        assert (documented[name] == "Required") == field.is_required(), name
        if isinstance(field.default, str | int | float):
            assert documented[name].lower() == str(field.default).lower(), name


def test_every_allowance_is_documented():
    allowances = (*sections.PLAIN_ALLOWANCES, *sections.NAMED_ALLOWANCES)
    assert [word for word in allowances if f"`{word}`" not in CONFIG_PAGE] == []


@pytest.mark.parametrize("text", examples(CONFIG_PAGE, "toml"), ids=lambda text: text[:20])
def test_each_example_config_is_valid(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    loaded = load_config(tmp_path / "config.toml", only_targets="[github]" not in text)
    assert loaded.targets or loaded.destinations


def test_the_sample_config_is_valid_as_it_is_and_with_every_option_on(tmp_path):
    assert list(load_config(ROOT / "config.toml").targets) == ["dgx", "eks"]
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?=\S)", "", (ROOT / "config.toml").read_text()))
    assert list(load_config(tmp_path / "all.toml").targets) == ["dgx", "eks", "here"]
