"""Keeps what a command prints of users' text from being obeyed when it runs in a workflow."""

import os
import re
import secrets


def disable_workflow_commands(text: str) -> str:
    """Wrap the text in `stop-commands` if the runner would obey it: `::` at a line's start, or `##[` anywhere."""
    if os.environ.get("GITHUB_ACTIONS") != "true" or not re.search(r"(^|[\r\n])[^\S\r\n]*::|##\[", text):
        return text
    token = secrets.token_hex(16)
    return f"::stop-commands::{token}\n{text}\n::{token}::"
