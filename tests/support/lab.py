"""Finds the parts of the lab that tests/lab/lab.sh started."""

import os
import shlex
import subprocess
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


def slurm_state():
    """What tells a fault of the lab from one of the product. The lab's logs are gone once it is down."""
    script = """
        timeout 15 squeue -o '%i %T %M %N %r %j'; timeout 15 sinfo -p batch
        for log in slurmctld n1 n2 n3 n4; do tail -v -n 12 log/$log.log; done
        ps -eo pid,stat,wchan:20,etimes,args | grep '[s]lurm.*d'
    """
    env = {"PATH": os.defpath, "SLURM_CONF": lab_env("slurm")["SLURM_CONF"]}
    done = subprocess.run(["sh", "-c", script], cwd=LAB / "slurm", env=env, capture_output=True, check=False)
    return (done.stdout + done.stderr).decode(errors="replace")
