"""Policies that are valid, and yet give away more than the operator is likely to mean."""

from collections.abc import Iterator
from itertools import product
from urllib.parse import urlsplit

from runferry.errors import InputError
from runferry.model.config.policy import NEVER_FOR_UNTRUSTED, RepoConfig, Rule
from runferry.model.config.sections import Config, KubernetesConfig, SshConfig, TargetConfig
from runferry.model.data.origin import MANUAL, Origin, Repository
from runferry.targets.interface import Diagnosis
from runferry.trust.exposure import OWN_USER_FIX, own_user, targets_of_own_user
from runferry.trust.policy import check_caller

DEPENDABOT = "dependabot[bot]"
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
    trusted: set[str] = set()
    untrusted: set[str] = set()
    chosen: set[str] = set()  # where the operator sends untrusted requests on purpose
    for section in config.repos.values():
        for rule in (None, *section.rules):
            policy = section.policy_under(rule, may_be_trusted=not (rule and rule.when.fork))
            (trusted if policy.trusted else untrusted).update(policy.targets)
            if not policy.trusted and not _is_stock(rule):
                chosen.update(policy.targets)
    refusing = untrusted.intersection(targets_of_own_user(config))
    for name in sorted(refusing):
        detail = f"They are refused on {name}, whose jobs run as the daemon's user"
        yield _untrusted_finding(name in chosen, detail, OWN_USER_FIX)
    for name in sorted(untrusted - refusing):
        account = _account_of(config.targets[name])
        if shared := sorted(other for other in trusted if _account_of(config.targets[other]) == account):
            detail = (
                f"On {name} they have {account}, as trusted jobs do on {', '.join(shared)}. "
                "On one cluster, they can read those jobs' secrets and alter their files"
            )
            fix = "Give the untrusted rule a target of its own, with another Unix user or namespace."
            yield _untrusted_finding(name in chosen, detail, fix)


def _is_stock(rule: Rule | None) -> bool:
    """Whether it is the rule that `init` writes. That only takes rights away, so it is never worse than none."""
    return (
        rule is not None
        and rule.when.actors == (DEPENDABOT,)
        and not (rule.when.fork or rule.gives("targets"))
    )


def _untrusted_finding(is_chosen: bool, detail: str, fix: str) -> Diagnosis:
    if is_chosen:
        return Diagnosis("untrusted jobs", "warning", detail, fix)
    return Diagnosis("Dependabot's jobs", "ok", detail)


def _account_of(target: TargetConfig) -> str:
    """Hosts are not compared, since one cluster has many login nodes and may have many kubeconfigs."""
    if isinstance(target, KubernetesConfig):
        return f"the namespace {target.namespace}"
    login = urlsplit(f"//{target.ssh}").username if isinstance(target, SshConfig) and target.ssh else None
    return f"the Unix user {login or own_user()}"
