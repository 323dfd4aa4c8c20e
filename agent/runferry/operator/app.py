"""The GitHub App that an operator registers: what it needs, and where."""

import socket
from urllib.parse import urlencode, urlsplit

PERMISSIONS = {
    "checks": "write",
    "deployments": "write",
    "actions": "read",
    "contents": "read",
    "pull_requests": "read",
}
STATUSES = {"statuses": "write"}  # unused, but branch protection needs it of a required check's source
ISSUES = {"issues": "write"}  # only where a repository has `issues = true`


def site_of(api_url: str) -> str:
    url = urlsplit(api_url)
    return f"{url.scheme}://{url.netloc if url.path.strip('/') else url.netloc.removeprefix('api.')}"


def registration_link(api_url: str, owner: str, personal: bool, issues: bool) -> str:
    site = site_of(api_url)
    form = {
        "name": f"runferry-{owner}-{socket.gethostname().partition('.')[0]}"[:34],  # GitHub's limit
        "url": f"{site}/{owner}",
        "public": "false",
        "webhook_active": "false",
        **PERMISSIONS,
        **STATUSES,
        **(ISSUES if issues else {}),
    }
    return f"{site}{'' if personal else f'/organizations/{owner}'}/settings/apps/new?{urlencode(form)}"
