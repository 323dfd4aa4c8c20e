"""The half of a policy that says who may ask: events, forks, refs and actors."""

from dataclasses import dataclass

from runferry.model.config.policy import (
    Policy,
    RepoConfig,
    allows_actor,
    allows_ref,
    is_workflow_among,
    workflow_file_name,
)
from runferry.model.data.origin import MANUAL, Origin
from runferry.trust.refusal import broken_rule

WORKFLOW_RUN = "workflow_run"

# Those that take write access to cause. A list of the dangerous ones would miss what GitHub adds.
DEFAULT_EVENTS = (
    "push",
    "pull_request",
    "merge_group",
    "schedule",
    "workflow_dispatch",
    "repository_dispatch",
    "release",
    "create",
)


@dataclass(frozen=True)
class Trigger:
    """The run behind a `workflow_run`. If it is one too, GitHub does not say what is behind it."""

    event: str
    workflow_file: str


def check_event(policy: Policy, event: str, workflow_file: str = "") -> None:
    allowed = DEFAULT_EVENTS if policy.events is None else policy.events
    if event == WORKFLOW_RUN:
        _check_workflow_file(policy, workflow_file)
    elif event not in allowed:
        what = f"a person's request (the event {MANUAL})" if event == MANUAL else f"the event {event}"
        raise broken_rule("events", f"{what} is not allowed", allowed)


def check_caller(section: RepoConfig, origin: Origin, trigger: Trigger | None = None) -> None:
    policy = section.policy_for(origin)
    if not origin.approval:
        check_event(policy, origin.event, origin.workflow_ref)
        if origin.fork and not policy.forks:
            raise broken_rule(
                "forks", "a fork caused this run, and forks are not allowed without an approval"
            )
    elif section.rule_for(origin) is None:
        # `events` has no say here, since listing issue_comment there would admit any comment.
        raise broken_rule("rules", "no rule with `when = {fork = true}` admits this commit of a fork")
    if trigger:
        _check_trigger(policy, trigger)
    if not allows_ref(policy.refs, origin.ref):
        ref = origin.ref if origin.ref.startswith("refs/") else "a commit that heads no named branch or tag"
        raise broken_rule("refs", f"{ref} is not allowed", policy.refs)
    if not allows_actor(policy.actors, origin.actor):
        raise broken_rule("actors", f"{origin.actor} is not allowed")


def _check_trigger(policy: Policy, trigger: Trigger) -> None:
    if trigger.event == WORKFLOW_RUN:
        _check_workflow_file(policy, trigger.workflow_file)
    elif trigger.event not in (*DEFAULT_EVENTS, *(policy.events or ())):
        raise broken_rule("events", f"the event {trigger.event}, behind the triggering run, is not allowed")


def _check_workflow_file(policy: Policy, path: str) -> None:
    if not is_workflow_among(policy.workflow_run, path):
        name = workflow_file_name(path)
        raise broken_rule(
            WORKFLOW_RUN, f"{name} may not be triggered by another workflow", policy.workflow_run
        )
