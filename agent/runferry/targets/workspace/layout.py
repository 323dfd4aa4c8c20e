"""Where things lie in a workspace. Running jobs depend on this, so it cannot change between releases.

WORKSPACE/rf-INSTANCE/
  lease/
  last-ended          the mark of the job that ended last
  login-node/         for each job that runs there: MARK, whose time is its last sign of life, and MARK.wanted
  caches/NAME/        a RUNFERRY_CACHE
  images/SCOPE/       SIF and squashfs files, named by a hash of repository, digest and architecture
  sources/NAME/       a git store
  requests/REQUEST/   shared/, an archive or a folder for each download, and a folder for each source
  attempts/MARK/
    claim             a link, made once: to the id of the job that may run here, or to "revoked"
    go-ahead          for a job with several targets: a link, made once, to "go" or by the job to "late"
    job/              the scripts; job/private/ holds secrets until the attempt is released
      unhealthy.N.txt the nodes that failed the health check, a line for each; N is 0, or an array's task
      children        the ids of the jobs that it has submitted; the link `released` dates the attempt's release
      wants, room     of a step: what it asks of its allocation, and then the nodes that it got
      checkout        an empty file with the time that every file of work/ was given; checkout.N for work.N/
      ready           written when work/ was complete, just before the job began; ready.N likewise
      files           the paths of all that the job left in its folder, if a re-run or a retry may need them
      output          $GITHUB_OUTPUT, and summary is $GITHUB_STEP_SUMMARY; output.N and summary.N likewise
    steps/            of an allocation: TIME.SIZE.MARK for each step that it should start, cancel.MARK to end one
    tmp/              $RUNNER_TEMP
    out/              logs, and the markers of start, end and fault
    work/             the job's copy of the repository; work.N/ after requeue N. Later jobs may continue in it
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runferry.targets.interface import Launch

REVOKED = "revoked"
MAIN_LOG = "main.log"
LAST_ENDED = "last-ended"


@dataclass(frozen=True)
class Bundle:
    """The files of an attempt's job/ folder."""

    launch: Launch
    files: Mapping[str, str]
    private: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class Layout:
    """The paths of one instance's files in a workspace."""

    workspace: str
    instance: str

    @property
    def root(self) -> str:
        return f"{self.workspace.rstrip('/')}/{self.mark_prefix.rstrip('-')}"

    @property
    def mark_prefix(self) -> str:
        return f"rf-{self.instance}-"

    def attempt(self, mark: str) -> str:
        return f"{self.root}/attempts/{mark}"

    def steps(self, mark: str) -> str:
        return f"{self.attempt(mark)}/steps"

    def private(self, mark: str) -> str:
        return f"{self.attempt(mark)}/job/private"

    def request(self, request_id: str) -> str:
        return f"{self.root}/requests/{request_id}"

    def shared(self, request_id: str) -> str:
        return f"{self.request(request_id)}/shared"

    @property
    def login_node(self) -> str:
        return f"{self.root}/login-node"

    @property
    def caches(self) -> str:
        return f"{self.root}/caches"

    @property
    def images(self) -> str:
        return f"{self.root}/images"

    def store(self, name: str) -> str:
        return f"{self.root}/sources/{name}"

    def cache(self, name: str) -> str:
        return f"{self.caches}/{name}"

    def archive(self, request_id: str, original: Path) -> str:
        """Where a file of the daemon's is staged. A request has one for each checkout and download."""
        variant = hashlib.sha256(str(original).encode()).hexdigest()[:8]
        return f"{self.request(request_id)}/source-{variant}.tar.gz"

    @classmethod
    def of(cls, workspace: str, mark: str) -> "Layout":
        return cls(workspace, instance=mark.partition("-")[2].partition("-")[0])


def work_folder(run: int) -> str:
    return f"work.{run}" if run else "work"
