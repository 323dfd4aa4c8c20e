"""A target's `health_check`: the shell text that runs it on a node, and what its failure means for an attempt.

The result travels apart from the job's exit code and log, so that a job cannot pass its bug off as a bad node.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shlex import join

from runferry.model.config.sections import TargetSection
from runferry.model.rules.bad_nodes import name_nodes
from runferry.targets.interface import Observation

EVIDENCE_CHARACTERS = 500

_FUNCTION = Path(__file__).with_name("health_check.sh").read_text()


def check_function(config: TargetSection, shell: str) -> str:
    """Defines `rf_check`, which fails and prints one line of evidence if this node is unhealthy."""
    script = "".join(
        f'{{ {line}\n}} || {{ code=$?; echo "(line {number} exited with code $code)"; exit $code; }}\n'
        for number, line in enumerate(config.health_check, start=1)
    )
    call = join(["rf_check_node", shell, str(config.health_check_seconds), script])
    return f"{_FUNCTION}rf_check() {{ {call}; }}\n"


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
