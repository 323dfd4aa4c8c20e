"""Where a request came from, as the daemon verified it."""

from collections.abc import Mapping

from runferry.model.common.base import Value

MANUAL = "manual"
ACTIONS_BOT = "github-actions[bot]"  # who GITHUB_TOKEN writes as
TRUSTED_SCOPE = "trusted"
DEFAULT_BRANCH_SCOPE = "default-branch"


class Repository(Value):
    """A repository that the App is installed on."""

    id: int
    name: str  # owner/name
    installation: int
    node_id: str = ""
    private: bool = False
    html_url: str = ""
    default_branch: str = "main"


class Origin(Value):
    """The commit, event, actor and workflow run behind a request, and whether it is trusted."""

    repository: Repository
    sha: str  # the commit that jobs run: on a pull request, the merge commit
    head_sha: str  # the commit that checks go on
    ref: str  # or the commit, when a person's request heads no branch or tag
    event: str  # MANUAL for a person's request
    actor: str
    run_id: int | None = None
    run_attempt: int | None = None
    run_number: int | None = None
    workflow_job_id: int | None = None  # the `check_run_id` claim; Enterprise Server has none
    workflow: str = ""
    workflow_ref: str = ""
    base_ref: str = ""  # the two branches of a pull request
    head_ref: str = ""
    pull_request: int | None = None
    fork: bool = False  # a fork's code caused the run
    approval: int | None = None  # the id of the comment that approved this commit of a fork
    trusted: bool = True  # False if its policy says `trusted = false`, and for whatever a fork caused

    @property
    def trust_scope(self) -> str:
        """With whom, within its repository, a request may share what it leaves behind.

        That is TRUSTED_SCOPE, or else the one pull request or ref that it belongs to.
        """
        if self.trusted and not self.fork:
            return TRUSTED_SCOPE
        if self.pull_request:
            return f"pull:{self.pull_request}"
        # Without a pull request, the ref of a run that a fork caused is the base branch, which all forks share.
        return f"run:{self.run_id}" if self.fork else f"ref:{self.ref}"

    @property
    def cache_scope(self) -> str:
        """Whose cache its jobs get. What an unreviewed run leaves behind must not reach the default branch's."""
        is_reviewed = self.branch == self.repository.default_branch and self.runs_its_ref
        return DEFAULT_BRANCH_SCOPE if is_reviewed and self.trusted else self.trust_scope

    @property
    def is_proposal(self) -> bool:
        """Whether it is about a change that is not merged yet. Some of these carry the default branch's ref."""
        unmerged = self.event.startswith("pull_request") or self.event == "merge_group"
        return unmerged or self.fork or self.pull_request is not None

    @property
    def runs_its_ref(self) -> bool:
        """Whether its ref vouches for what it runs. A person's run file comes from their own disk."""
        return self.event != MANUAL and not self.is_proposal

    @property
    def branch(self) -> str | None:
        return self.ref.removeprefix("refs/heads/") if self.ref.startswith("refs/heads/") else None

    @property
    def run_url(self) -> str | None:
        if self.run_id is None:
            return None
        return f"{self.repository.html_url}/actions/runs/{self.run_id}/attempts/{self.run_attempt}"

    def attribution(self) -> dict[str, str]:
        """Who asked, as a job carries it on the cluster for the site's admins. A person's request has no run."""
        run = {"run": str(self.run_id)} if self.run_id else {}
        return {"repository": self.repository.name, "actor": self.actor, "ref": self.ref, **run}

    def context(self) -> dict[str, str]:
        """What `${{ github.X }}` looks up. Jobs get each entry as the variable GITHUB_X."""
        repository = self.repository
        return {
            "repository": repository.name,
            "repository_id": str(repository.id),
            "repository_owner": repository.name.partition("/")[0],
            "server_url": repository.html_url.removesuffix(f"/{repository.name}"),
            "sha": self.sha,
            "ref": self.ref,
            "ref_name": self.ref.split("/", 2)[-1],
            "ref_type": "tag" if self.ref.startswith("refs/tags/") else "branch",
            "base_ref": self.base_ref,
            "head_ref": self.head_ref,
            "event_name": self.event,
            "actor": self.actor,
            "run_id": str(self.run_id or ""),
            "run_attempt": str(self.run_attempt or ""),
            "run_number": str(self.run_number or ""),
            "workflow": self.workflow,
        }


# What `${{ github.X }}` is where no workflow run says, as in `runferry check`.
PLACEHOLDERS = Origin(
    repository=Repository(id=1, name="owner/repo", installation=1, html_url="https://github.com/owner/repo"),
    sha="0" * 40,
    head_sha="0" * 40,
    ref="refs/heads/main",
    event="push",
    actor="actor",
    run_id=1,
    run_attempt=1,
    run_number=1,
    workflow="workflow",
).context()


def github_context(environ: Mapping[str, str]) -> dict[str, str]:
    """The names of `Origin.context()`, each from its GITHUB_* variable, else with a placeholder."""
    return {name: environ.get(f"GITHUB_{name.upper()}") or value for name, value in PLACEHOLDERS.items()}
