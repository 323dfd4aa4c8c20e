"""The health check in the outer script, and the report that it leaves in the attempt's folder."""

from collections.abc import Collection
from pathlib import Path
from shlex import quote

from runferry.model.config.sections import TargetSection
from runferry.targets.health_check import check_function

_AROUND_JOB = Path(__file__).with_name("health.sh").read_text()
_HERE = 'bash -c "$rf_node_check"'


def around_job(config: TargetSection, node_name: str, on_each_node: str = _HERE) -> str:
    """For `Frame.health_check`. The arguments are shell text, and `on_each_node` runs $rf_node_check in bash."""
    if not config.health_check:
        return ""
    check = f"{check_function(config, 'bash')}said=$(rf_check) || printf '%s %s\\n' {node_name} \"$said\""
    return f"rf_node_check={quote(check)}\nrf_check_nodes() {{\n{on_each_node}\n}}\n{_AROUND_JOB}"


def read_report(text: str, nodes: Collection[str]) -> dict[str, str]:
    """The evidence by node. Where the scheduler has named the attempt's nodes, no other is believed."""
    lines = (line.partition(" ") for line in text.split("\n"))
    return {node: evidence for node, _, evidence in lines if evidence and (node in nodes or not nodes)}
