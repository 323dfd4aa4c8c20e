"""Pull requests from forks and their approvals, in the sandbox and in the simulation."""

QUARANTINE = {
    "kind": "slurm",
    "workspace": "/quarantine",
    "ssh": "strangers@login.invalid",
}  # never contacted
FORK_RULE = {"when": {"fork": True}, "trusted": False, "targets": ["quarantine"]}


def open_fork_pull(github, changes=None, author="stranger"):
    return github.open_pull(changes=changes or {"a": author}, fork=True, author=author)


def approval(github, pull, body=None, *, by="maintainer", role="write"):
    """The workflow job that a comment starts. By default the comment approves the pull request's head."""
    github.add_person(by, role)
    return github.comment_on(pull, by, body or f"/runferry test {pull.head_sha}")


def admit_forks(world):
    """Gives a simulated daemon a target of another user, on the same cluster, and a rule for forks."""
    world.clusters["quarantine"] = world.cluster
    world.config["targets"]["quarantine"] = QUARANTINE
    world.policy["rules"] = [FORK_RULE]


def post_approval(world, ci_job, jobs, **settings):
    return world.post(jobs, ci_job, approval_comment_id=ci_job.run.comment.id, **settings)
