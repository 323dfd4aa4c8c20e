"""A target's `health_check`: the values with which it runs on a node, and what its failure means for an attempt.

The result travels apart from the job's exit code and log, so that a job cannot pass its bug off as a bad node.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from shlex import join

from runferry.model.config.sections import TargetSection
from runferry.model.rules.bad_nodes import name_nodes
from runferry.targets.interface import Observation
from runferry.targets.shell import Values

EVIDENCE_CHARACTERS = 500


def check_values(config: TargetSection, shell: str) -> Values:
    """For health_check.sh."""
    lines, seconds = join(config.health_check), config.health_check_seconds
    return {"health_lines": lines, "health_seconds": seconds, "health_shell": shell}


def read_report(text: str, nodes: Collection[str]) -> dict[str, str]:
    """The evidence by node. Where the scheduler has named the attempt's nodes, no other is believed."""
    lines = (line.partition(" ") for line in text.split("\n"))
    return {node: evidence for node, _, evidence in lines if evidence and (node in nodes or not nodes)}


def blame_nodes(seen: Observation, unhealthy: Mapping[str, str]) -> Observation:
    """Make a failure the cluster's, if these nodes failed the check.

    Passes and cancels stay as they are. So does a lost job, which must not be retried since it may still run.
    """
    if not (unhealthy and seen.outcome and seen.outcome.conclusion in ("failure", "timed_out")):
        return seen
    if seen.outcome.cause == "lost":
        return seen
    unhealthy = {node: " ".join(text.split())[-EVIDENCE_CHARACTERS:] for node, text in unhealthy.items()}
    reason = f"The health check failed on {name_nodes(unhealthy)}: {next(iter(unhealthy.values()))}"
    outcome = seen.outcome.model_copy(update={"conclusion": "failure", "cause": "cluster", "reason": reason})
    return replace(seen, outcome=outcome, unhealthy=unhealthy)
