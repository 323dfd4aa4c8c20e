"""Recognises tokens and keys by the formats that their issuers give them."""

import re

_FORMATS = (
    r"gh[pousr]_[A-Za-z0-9_.-]{36,}",  # GitHub
    r"github_pat_\w{22,}",
    r"gl(pat|dt|rt|cbt)-[\w.-]{20,}",  # GitLab
    r"hf_[A-Za-z0-9]{34,}",  # Hugging Face
    r"(AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"AIza[\w-]{35}",  # Google
    r"ya29\.[\w.-]{40,}",
    r"nvapi-[\w-]{40,}",  # NVIDIA
    r"sk-((ant|proj|svcacct)-[\w-]{40,}|[A-Za-z0-9]{48})",  # Anthropic and OpenAI
    r"xox[abprs]-[0-9][A-Za-z0-9-]{20,}",  # Slack
    r"pypi-Ag[\w-]{50,}",
    r"npm_[A-Za-z0-9]{36}",
    r"dckr_[op]at_[\w-]{20,}",  # Docker Hub
    r"eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]{8,}",  # a JSON web token
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(\s|\\n)*[A-Za-z0-9+/]{16}[^-]*",
)
_CREDENTIAL = re.compile(rf"(?<![A-Za-z0-9])({'|'.join(_FORMATS)})", re.ASCII)


def credentials_in(text: str) -> list[str]:
    return [match[0] for match in _CREDENTIAL.finditer(text)]
