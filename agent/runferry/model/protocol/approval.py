"""The comment with which a maintainer approves one commit of a fork's pull request."""

import re

COMMAND = "/runferry test"
_APPROVAL = re.compile(rf"{COMMAND}[ \t]+([0-9a-f]{{40}}|[0-9a-f]{{64}})", re.IGNORECASE)


def is_meant_as_approval(comment: str) -> bool:
    """Case is ignored, as it is by `startsWith` in a workflow."""
    return comment.lstrip().lower().startswith(COMMAND)


def approved_sha(comment: str) -> str | None:
    """The full commit id that the comment's first line approves. A short id would be cheap to collide with."""
    found = _APPROVAL.fullmatch(comment.strip().partition("\n")[0].strip())
    return found[1].lower() if found else None
