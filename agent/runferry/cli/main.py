"""The `runferry` command. Each subcommand's module is imported only when it is needed, for a quick start."""

import importlib
import io
import os
import sys
from importlib.metadata import version
from keyword import iskeyword

from runferry.cli.workflow_commands import disable_workflow_commands
from runferry.errors import InputError, RunferryError
from runferry.results.tail import printable

ABOUT = "Run GitHub CI jobs on Slurm and Kubernetes clusters."
GROUPS = {
    "For developers": {
        "try": "Run a file on this machine or a cluster, without GitHub.",
        "check": "Validate run files, and show what they would send.",
        "submit": "Post a request, and follow it to its verdict.",
        "wait": "Follow a request that was posted earlier.",
        "results": "Read test reports as the daemon would.",
        "sandbox": "Serve the current folder from a stand-in for GitHub.",
    },
    "For operators": {
        "init": "Write a config, a sealing key and a service for this host.",
        "doctor": "Test the set-up, and give the fix for each failure.",
        "serve": "Run the daemon.",
        "status": "Show what is running, and why each job waits.",
        "list": "List requests by repository, actor, run, commit or pull request.",
        "logs": "Print a job's log.",
        "cancel": "Cancel requests or jobs.",
        "drain": "Take no new work, and let what has begun run to its end.",
        "avoid": "Keep new jobs off a node.",
        "reload": "Make the daemon read its config again.",
        "rotate-key": "Make a new sealing key.",
        "sweep": "Remove orphaned jobs and expired workspaces.",
        "cache": "List or clear the jobs' caches.",
    },
}
COMMANDS = {  # each with its module
    name: name.replace("-", "_") + "_" * iskeyword(name) for group in GROUPS.values() for name in group
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # users' text may not fit the locale
    first = sys.argv[1] if sys.argv[1:] else None
    if first == "--version":
        print(f"runferry {version('runferry')}")
    elif first in ("--help", "-h", None) and "_RUNFERRY_COMPLETE" not in os.environ:
        print(_overview())
        sys.exit(0 if first else InputError.exit_code)
    else:
        _run([first] if first in COMMANDS else list(COMMANDS))


def _overview() -> str:
    lines = ["Usage: runferry COMMAND [ARGUMENTS]", "", ABOUT]
    for title, commands in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<12}{summary}" for name, summary in commands.items())]
    more = ["`runferry COMMAND --help` says more. Also: --version, --install-completion."]
    return "\n".join([*lines, "", *more])


def _run(names: list[str]) -> None:
    from runferry.cli.options import command_line

    modules = {name: importlib.import_module(f"runferry.cli.{COMMANDS[name]}") for name in names}
    try:
        command_line({name: module.command for name, module in modules.items()})(prog_name="runferry")
    except (RunferryError, OSError) as error:  # the latter for a full disk or a stale mount
        print(disable_workflow_commands(printable(f"runferry: {error}")), file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, RunferryError) else RunferryError.exit_code)
