"""Finds the parts of the lab that tests/lab/lab.sh started."""

import os
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
OUTSIDE = ROOT.parent / "shared" / "outside"
LAB = Path(os.environ.get("RUNFERRY_LAB", "/tmp/runferry-lab"))
PARTS = ("slurm", "kubernetes", "s3", "registry", "tools", "workloads")


def is_up(part):
    return (LAB / part / "env").exists()


def lab_env(part, lab=LAB):
    """The variables that a part's script wrote, as `export NAME=value` lines."""
    words = shlex.split((lab / part / "env").read_text())
    return dict(word.split("=", 1) for word in words if word != "export")
