"""Policies that are valid, and yet give away more than the operator is likely to mean."""

from collections.abc import Iterator
from itertools import product

from runferry.errors import InputError
from runferry.model.config.policy import NEVER_FOR_UNTRUSTED, RepoConfig
from runferry.model.config.sections import Config
from runferry.model.data.origin import MANUAL, Origin, Repository
from runferry.targets.interface import Diagnosis
from runferry.trust.exposure import why_closed_to_untrusted
from runferry.trust.policy import check_caller

ANY_BRANCH = "refs/heads/unreviewed"
# What whoever can push a branch can cause: the event, its ref, and the grants that such a request can use.
UNREVIEWED_RUNS = (
    ("push", ANY_BRANCH, ("secrets", "promote")),
    ("create", ANY_BRANCH, ("secrets", "promote")),
    ("workflow_dispatch", ANY_BRANCH, ("secrets", "promote")),
    (MANUAL, ANY_BRANCH, ("secrets",)),
    ("pull_request", "refs/pull/1/merge", ("secrets",)),
)


def diagnose(config: Config) -> Iterator[Diagnosis]:
    for name, section in config.repos.items():
        if keys := sorted(set(_grants_to_any_branch(section))):
            detail = f"In {name}, a branch that nobody has reviewed gets {' and '.join(f'`{key}`' for key in keys)}"
            fix = 'Move them into a rule with `when = {refs = ["main"]}`, and protect that branch.'
            yield Diagnosis("grants", "warning", detail, fix)
        yield from _idle_grants(name, section)
    yield from _untrusted_targets(config)


def _grants_to_any_branch(section: RepoConfig) -> Iterator[str]:
    """Tries such runs against the policy, with each actor and workflow that it names."""
    conditions = [rule.when for rule in section.rules]
    lists = [*(each.actors for each in section.all_policies()), *(when.actors for when in conditions)]
    actors = {"", *(login for logins in lists for login in logins or ())}
    workflows = {"", *(file for when in conditions for file in when.workflows or ())}
    repository = Repository(id=0, name="", installation=0)
    for (event, ref, keys), actor, workflow in product(UNREVIEWED_RUNS, actors, workflows):
        origin = Origin(
            repository=repository,
            sha="",
            head_sha="",
            ref=ref,
            event=event,
            actor=actor,
            workflow_ref=workflow,
        )
        try:
            check_caller(section, origin)
        except InputError:
            continue
        policy = section.policy_for(origin)
        yield from (key for key in keys if getattr(policy, key))


def _idle_grants(name: str, section: RepoConfig) -> Iterator[Diagnosis]:
    for number, rule in enumerate(section.rules, start=1):
        keys = [key for key in NEVER_FOR_UNTRUSTED if rule.gives(key) and getattr(rule, key)]
        if keys and not section.policy_under(rule).trusted:
            detail = f"Rule {number} of {name} is for untrusted requests, which never get {', '.join(keys)}"
            yield Diagnosis("grants", "warning", detail, "Remove those keys from the rule.")


def _untrusted_targets(config: Config) -> Iterator[Diagnosis]:
    """A rule that only takes rights away, as those of `init` do, is no warning: it is never worse than none."""
    is_chosen: dict[str, bool] = {}  # by target: whether untrusted requests are sent there on purpose
    for section in config.repos.values():
        for rule in (None, *section.rules):
            policy = section.policy_under(rule)
            on_purpose = policy.forks or rule is None or bool(rule.when.fork) or rule.gives("targets")
            has_fork_rule = rule is None and any(each.when.fork for each in section.rules)
            for name in policy.targets if not policy.trusted or (policy.forks and not has_fork_rule) else ():
                is_chosen[name] = is_chosen.get(name) or on_purpose
    for name, on_purpose in sorted(is_chosen.items()):
        reason = why_closed_to_untrusted(config, name, {})
        if reason and on_purpose:
            fix = "Give the untrusted rule a target of its own, with another Unix user or namespace."
            yield Diagnosis("untrusted jobs", "warning", f"They are refused: {reason}", fix)
        elif reason:
            yield Diagnosis("untrusted jobs", "ok", f"They are refused: {reason}")
