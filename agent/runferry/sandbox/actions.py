"""Starts workflow runs with the ref, commit and origin that GitHub gives each event."""

from functools import cached_property

from runferry.sandbox.records import Comment, Permissions
from runferry.sandbox.repository import PullRequest, StoredRepository
from runferry.sandbox.workflows import Job, Run
from runferry.sandbox.world import World


class WorldWithActions(World):
    """Adds workflow runs, and the comments that can start them, to the world."""

    @cached_property
    def runs(self) -> dict[int, Run]:
        return {}

    def start_job(
        self,
        repo: StoredRepository | None = None,
        *,
        event: str | None = None,
        ref: str | None = None,
        pull: PullRequest | None = None,
        triggered_by: Run | None = None,
        actor: str | None = None,
        workflow: str = ".github/workflows/ci.yml",
        workflow_name: str = "CI",
        name: str = "build",
        permissions: Permissions | None = None,
    ) -> Job:
        """Starts a run with one running job. `ref` is a branch's name or a full ref."""
        repo = repo or (pull.repository if pull else triggered_by.repo if triggered_by else self.repo)
        event = event or ("pull_request" if pull else "workflow_run" if triggered_by else "push")
        on_pull = (pull or self.open_pull(repo)) if event.startswith("pull_request") else None
        if on_pull and event != "pull_request_target":
            ref = f"refs/pull/{on_pull.number}/merge"
        ref = ref or repo.default_branch
        ref = ref if ref.startswith("refs/") else f"refs/heads/{ref}"
        sha = repo.refs[ref].sha if ref in repo.refs else _create(repo, ref)
        run = Run(
            world=self,
            id=self.next_id(),
            number=len(self.runs) + 1,
            repo=repo,
            event=event,
            ref=ref,
            sha=sha,
            head_sha=on_pull.head_sha if on_pull else sha,
            head_branch=on_pull.branch if on_pull else ref.split("/", 2)[2],
            head_repository=on_pull.head_repository if on_pull else repo,
            actor=self.account(actor or (pull.issue.creator.login if pull else "octocat")),
            workflow=workflow,
            name=workflow_name,
            created_at=self.now(),
            pull=on_pull or pull,
            triggered_by=triggered_by,
        )
        self.runs[run.id] = run
        return run.add_job(name, permissions)

    def comment_on(self, pull: PullRequest, author: str, body: str) -> Job:
        """Adds a comment, and starts the run that a workflow with `on: issue_comment` would have for it."""
        comment = Comment(self.next_id(), self.account(author), self.now(), body)
        pull.issue.comments.append(comment)
        job = self.start_job(
            event="issue_comment", pull=pull, actor=author, workflow=".github/workflows/comment.yml"
        )
        job.run.comment = comment
        return job


def _create(repo: StoredRepository, ref: str) -> str:
    repo.refs[ref] = repo.head
    return repo.sha
