"""Turns the command line into a request, and finds its faults before anything is posted."""

import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runferry.client.caller import Environment
from runferry.client.request.commit import PostedCommit
from runferry.errors import InputError
from runferry.model.common.credentials import credentials_in
from runferry.model.data.submission import (
    MAX_NAME_SUFFIX,
    QUEUE_PATTERN,
    Submission,
    check_name,
    refuse_workflow_token,
)
from runferry.model.protocol.payload import write_body
from runferry.model.protocol.sealing import PrivateKey, read_public_key, seal_contents, seal_secrets
from runferry.model.runfile.files import read_files
from runferry.model.runfile.plan import make_plan

QUEUE = "runferry"
ACCEPT_SECONDS = 300
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Order:
    """What the person or workflow asked for."""

    file: str  # relative to `root`
    root: Path
    queue: str = QUEUE
    text: str | None = None  # the run file, if it is on no disk
    ref: str | None = None  # a person's choice of commit
    vars: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    public_key: str | None = None
    only: tuple[str, ...] = ()
    name_suffix: str = ""
    detach: bool = False
    accept_seconds: float = ACCEPT_SECONDS

    def __post_init__(self) -> None:
        for name, value in self.secrets.items():
            if value != value.encode(errors="replace").decode():
                raise InputError(f"the secret {name} is not UTF-8 text. Store it as base64")
        if self.detach:
            refuse_workflow_token(self.secrets)
        if self.secrets and not self.public_key:
            raise InputError(
                "--secret needs the daemon's public key: give --public-key or RUNFERRY_PUBLIC_KEY"
            )
        if self.public_key:
            read_public_key(self.public_key)
        if not re.fullmatch(QUEUE_PATTERN, self.queue):
            raise InputError(f"--queue takes up to 40 letters, digits, dots and dashes, not {self.queue!r}")
        if len(self.name_suffix) > MAX_NAME_SUFFIX or not self.name_suffix.isprintable():
            raise InputError(f"--name-suffix takes one line of at most {MAX_NAME_SUFFIX} characters")
        if not 0 < self.accept_seconds <= 3600:
            raise InputError("--accept-timeout should be above 0 and at most 3600 seconds")


def read_secrets(names: Sequence[str], env: Environment) -> dict[str, str]:
    for name in names:
        if not _NAME.fullmatch(name):  # the message must not repeat it: it may be NAME=value
            raise InputError("--secret takes only a name. The value comes from the variable of that name")
        if not env.get(name):
            raise InputError(f"--secret {name}: the variable {name} is empty or not set")
    return {name: env[name] for name in names}


def path_in(root: Path, file: Path) -> str:
    """A file as it is named from the current folder, named from the repository's root if it lies inside."""
    for path in (Path(os.path.normpath(file.absolute())), file.resolve()):
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return str(file.absolute())


def expected_check_name(order: Order, commit: PostedCommit) -> str:
    """The name that the daemon would give the summary check of this order."""
    submission = compose(order, commit, new_request_id(), PrivateKey.generate())
    return check_name(order.queue, submission, make_plan(submission, commit.context).settings.name)


def as_posted(order: Order, submission: Submission, commit: PostedCommit) -> Submission:
    """Every reader of the repository sees a request. So seal what it holds, or else refuse a credential in it."""
    if order.public_key:
        return seal_contents(order.public_key, submission, commit.context["repository"])
    texts = {f"the var {name}": value for name, value in order.vars.items()}
    for place, text in {**texts, "an input of the action": order.text or ""}.items():
        if credentials_in(text):
            raise InputError(
                f"{place} holds a token or key, which every reader of the repository would see. "
                "Send it with `secrets` and `public-key`, or with --secret and --public-key"
            )
    return submission


def new_request_id() -> str:
    return secrets.token_hex(8)


def compose(order: Order, commit: PostedCommit, request_id: str, key: PrivateKey) -> Submission:
    """Make the submission for an order. Its `accept_by` is filled in at the moment of posting."""
    submission = Submission(
        id=request_id,
        queue=order.queue,
        accept_by=0,
        file=order.file,
        files=read_files(order.file, order.vars, order.only, commit.context, order.root, order.text),
        vars=order.vars,
        only=order.only,
        name_suffix=order.name_suffix.strip(),
        detach=order.detach,
        reply_key=key.public,
        triggering_run_id=commit.triggering_run_id,
        approval_comment_id=commit.approval_comment_id,
    )
    if order.secrets and order.public_key:
        repository = commit.context["repository"]
        sealed = seal_secrets(order.public_key, order.secrets, submission, repository, commit.sha)
        submission = submission.model_copy(update={"sealed_secrets": sealed})
    write_body(submission)
    return submission
