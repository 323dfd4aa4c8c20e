"""Runs the benchmarks: `python -m bench [NAME...]`. For one at another size: `python -m bench.NAME --help`.

Debian 12, as root. Most start a Slurm of their own, and those in NEEDS need `make lab-up`.
Exits with 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.lab import is_up

# The benchmarks of a stage run side by side. They mostly wait, but for `hour`, which gives way.
STAGES = (
    ("hour", "idle", "polling", "reactions", "kubernetes"),
    ("ends",),
    ("queue", "reuse", "hang"),
    ("burst",),
    ("children",),
    ("thousand",),
    ("scale", "pickup"),
    ("results",),
    ("history",),
    ("listing",),
    ("command_line",),
    ("images",),
    ("handover",),
    ("workspace",),
    ("mirror",),
    ("sources",),
    ("files",),
    ("neighbours",),
    ("standby",),
    ("busy",),
)
NAMES = [name for stage in STAGES for name in stage]
NEEDS = {
    "hang": ["workloads"],
    "workspace": ["workloads"],
    "kubernetes": ["kubernetes"],
    "results": ["s3"],
    "neighbours": ["s3"],
    "images": ["registry", "tools"],
}


def run(name):
    if down := [part for part in NEEDS.get(name, ()) if not is_up(part)]:
        print(f"## {name}: left out; it needs `tests/lab/lab.sh up {' '.join(down)}`\n", flush=True)
        return False
    began = time.monotonic()
    command = [*(["chrt", "--idle", "0"] if name == "hour" else []), sys.executable, "-m", f"bench.{name}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(f"## {name} ({time.monotonic() - began:.0f} s)\n{done.stdout}", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    chosen = parser.parse_args().names or NAMES
    if unknown := set(chosen) - set(NAMES):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    met = []
    for stage in STAGES:
        with ThreadPoolExecutor(len(stage)) as pool:  # on Ctrl-C it waits while they clean up
            met += pool.map(run, [name for name in stage if name in chosen])
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
