"""The texts on GitHub that runferry reads back: a daemon's acceptance, and a maintainer's approval of a fork."""

import hashlib
import re
from dataclasses import dataclass

_SIGNATURE = re.compile(r" by daemon ([0-9a-f]+)\.([0-9a-f]{4}) on (\S+)$")
COMMAND = "/runferry test"
_APPROVAL = re.compile(rf"{COMMAND}[ \t]+([0-9a-f]{{40}}|[0-9a-f]{{64}})", re.IGNORECASE)


@dataclass(frozen=True)
class DaemonName:
    """Tells daemons of one App and queue apart. It shows on GitHub, so it holds no path."""

    record_created_ms: int  # identifies its record; a standby and a restored copy have the same
    place: str  # a hash of its host and state folder, which outlasts the loss of the record
    host: str

    @classmethod
    def make(cls, record_created_at: float, host: str, state_dir: object) -> "DaemonName":
        place = hashlib.sha256(f"{host}:{state_dir}".encode()).hexdigest()[:4]
        return cls(int(record_created_at * 1000), place, host.partition(".")[0][:30] or "?")

    @classmethod
    def in_status(cls, description: str | None) -> "DaemonName | None":
        """The name in a status's description. None if it has none, like a refusal or a verdict."""
        found = _SIGNATURE.search(description or "")
        return cls(int(found[1], 16), found[2], found[3]) if found else None

    def __str__(self) -> str:
        return f"{self.record_created_ms:x}.{self.place} on {self.host}"

    def acceptance(self, request_id: str) -> str:
        return f"Admitted as request {request_id} by daemon {self}"


def is_meant_as_approval(comment: str) -> bool:
    """Case is ignored, as it is by `startsWith` in a workflow."""
    return comment.lstrip().lower().startswith(COMMAND)


def approved_sha(comment: str) -> str | None:
    """The full commit id that the comment's first line approves. A short id would be cheap to collide with."""
    found = _APPROVAL.fullmatch(comment.strip().partition("\n")[0].strip())
    return found[1].lower() if found else None
