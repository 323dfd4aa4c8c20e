"""GitHub's published REST description and GraphQL schema, fetched with npm and trimmed to load quickly."""

import fcntl
import hashlib
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import graphql

from runferry.sandbox.routes.graphql import schema as sandbox_schema

CACHE = Path(__file__).parents[2] / ".cache" / "github"
REST = ("@octokit/openapi@24.0.0", "package/generated/api.github.com.json")
GRAPHQL = ("@octokit/graphql-schema@16.0.0", "package/schema.graphql")
KEPT_PATHS = re.compile(
    r"/(app|app/installations.*|installation/repositories|rate_limit|user)"
    r"|/repos/\{owner\}/\{repo\}(/(installation|deployments|check-runs|commits|tarball|contents|collaborators"
    r"|git/trees|actions/runs|actions/jobs|pulls/\{pull_number\}(/files)?$|issues|labels).*)?"
)
PROSE = ("description", "example", "examples", "title", "summary")


@cache
def load():
    """The REST description and the GraphQL schema, or None where there is no npm to fetch them with."""
    type_names = sorted(sandbox_schema().type_map)
    key = hashlib.sha256(Path(__file__).read_bytes() + repr(type_names).encode()).hexdigest()[:12]
    trimmed = CACHE / f"trimmed-{key}.json"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not trimmed.exists():
            if not shutil.which("npm"):
                return None
            rest = _trim_rest(json.loads(_fetch(*REST)))
            trimmed.write_text(json.dumps([rest, _trim_graphql(_fetch(*GRAPHQL), type_names)]))
    rest, sdl = json.loads(trimmed.read_text())
    return rest, graphql.build_schema(sdl)


def _fetch(package, member):
    kept = CACHE / package.replace("/", "-")
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["npm", "pack", "--silent", package], cwd=folder, check=True, timeout=240)
            with tarfile.open(next(Path(folder).glob("*.tgz"))) as archive:
                kept.write_bytes(archive.extractfile(member).read())
    return kept.read_text(encoding="utf-8")


def _trim_rest(description):
    """The kept paths and the components that they refer to, as JSON Schema and without prose."""
    components = {}

    def trim(node, names=False):
        if isinstance(node, list):
            return [trim(item) for item in node]
        if not isinstance(node, dict):
            return node
        if names:
            return {name: trim(value) for name, value in node.items()}
        if "$ref" in node:
            return refer(node["$ref"])
        kept = {k: trim(v, k == "properties") for k, v in node.items() if k not in PROSE}
        return {"if": {"type": "null"}, "else": kept} if kept.pop("nullable", False) else kept

    def refer(pointer):
        _, _, section, name = pointer.split("/")
        if section != "schemas":
            return trim(description["components"][section][name])
        if name not in components:
            components[name] = None
            components[name] = trim(description["components"][section][name])
        return {"$ref": f"#/$defs/{name}"}

    paths = {path: trim(item) for path, item in description["paths"].items() if KEPT_PATHS.fullmatch(path)}
    # The description has an installation's account be both a user and an enterprise. It is either.
    account = components["installation"]["properties"]["account"]["else"]
    account["anyOf"] = account.pop("allOf")
    return {"paths": paths, "$defs": components}


def _trim_graphql(text, type_names):
    """The published definitions of those types, less the fields that lead to others."""

    def known(field):
        types = [field.type, *(argument.type for argument in getattr(field, "arguments", None) or ())]
        return all(graphql.print_ast(node).strip("[]!") in type_names for node in types)

    def trim(definition):
        parts = {key: getattr(definition, key) for key in definition.keys}
        if "fields" in parts:
            parts["fields"] = tuple(field for field in definition.fields if known(field))
        if parts.get("interfaces"):
            parts["interfaces"] = tuple(
                node for node in definition.interfaces if node.name.value in type_names
            )
        return graphql.print_ast(type(definition)(**parts))

    bare = re.sub(r'(?s)""".*?"""', "", text)
    wanted = (
        rf"(?ms)^(?:directive [^\n]*\(.*?\) on [^\n]*|scalar [^\n]*|\w+ (?:{'|'.join(type_names)}) .*?^}})"
    )
    return "\n".join(trim(node) for node in graphql.parse("\n".join(re.findall(wanted, bare))).definitions)
