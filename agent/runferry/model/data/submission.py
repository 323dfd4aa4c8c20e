"""What a client asks for: the content of a request, before anything in it is trusted."""

from collections.abc import Mapping

from pydantic import Field

from runferry.errors import InputError
from runferry.model.common.base import Value

QUEUE_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,39}$"
MAX_NAME_SUFFIX = 200
LONGEST_WAIT_SECONDS = 24 * 3600  # until a request is accepted, whatever `accept_by` says
# This close to `accept_by`, an outage becomes a refusal, so that the client hears the cause.
LAST_TRY_SECONDS = 60
# The description of the `queued` status during a drain.
DRAIN_NOTICE = "The operator is draining the daemon, so it takes no new request until the drain is lifted"
# A workflow job ends after six hours, of which its steps before the request have used some.
_NEAR_RUNNER_LIMIT = (5 * 3600, 6 * 3600 + 600)


class Submission(Value):
    """The run file and its files, with the options of `submit`."""

    id: str = Field(pattern=r"^[a-z0-9][a-z0-9-]{7,39}$")
    queue: str
    accept_by: float = Field(allow_inf_nan=False)  # seconds since the epoch
    file: str  # the run file's path, a key of `files`
    files: dict[str, str]  # the run file and the files it names
    vars: dict[str, str] = {}
    only: tuple[str, ...] = ()
    name_suffix: str = Field(default="", max_length=MAX_NAME_SUFFIX)  # tells two uses of a run file apart
    detach: bool = False
    reply_key: str | None = None  # the client's public key, to which links into storage are sealed
    sealed_secrets: str | None = None
    sealed_contents: str | None = None  # `files` and `vars`, which are then empty until the daemon opens this
    triggering_run_id: int | None = None  # for `workflow_run`; the daemon asks GitHub about that run
    approval_comment_id: int | None = None  # for `issue_comment`; the daemon asks GitHub about that comment


def runner_limit_hint(waited_seconds: float) -> str:
    """What to add to the reason why a workflow has cancelled its request after this long."""
    earliest, latest = _NEAR_RUNNER_LIMIT
    hint = ", probably at the runner's limit of six hours. With `detach`, no runner has to wait"
    return hint if earliest <= waited_seconds <= latest else ""


def refuse_workflow_token(secrets: Mapping[str, str]) -> None:
    """Call it for a detached request, whose jobs outlive the workflow and its token."""
    for name, value in secrets.items():
        if value.startswith("ghs_"):
            raise InputError(
                f"secrets: {name} is a workflow's own token, which expires before a detached request's jobs run"
            )


def check_name(queue: str, submission: Submission, name: str, is_manual: bool = False) -> str:
    """The name of the summary check.

    Only a workflow's whole request gets the one that branch protection can require.
    """
    kind = " (manual)" if is_manual else " (partial)" if submission.only else ""
    return f"{queue}{kind}: {name}"
