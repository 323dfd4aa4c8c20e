"""`${{ github.X }}` where no daemon has verified it: for `check`, and for the client as it reads files."""

from collections.abc import Mapping

PLACEHOLDERS = {
    "repository": "owner/repo",
    "repository_id": "1",
    "repository_owner": "owner",
    "server_url": "https://github.com",
    "sha": "0" * 40,
    "ref": "refs/heads/main",
    "ref_name": "main",
    "ref_type": "branch",
    "base_ref": "",
    "head_ref": "",
    "event_name": "push",
    "actor": "actor",
    "run_id": "1",
    "run_attempt": "1",
    "run_number": "1",
    "workflow": "workflow",
}


def github_context(environ: Mapping[str, str]) -> dict[str, str]:
    """The names of `Origin.context()`, each from its GITHUB_* variable, else with a placeholder."""
    return {name: environ.get(f"GITHUB_{name.upper()}") or value for name, value in PLACEHOLDERS.items()}
