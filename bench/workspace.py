"""Jobs that continue in their build's workspace, over SSH with round trips of 100 ms.

First, the time from a build's last command to the next job's first, for an empty build and a large one. Then one
changed line in a CMake project with ccache, and test shards, beside a runner that keeps its checkout and calls
`sbatch --wait`: on an idle cluster, and on one that holds every submit.
"""

import asyncio
import json
import os
import statistics
import time

from bench.commands import run
from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import matrix, open_rig
from tests.support import posting
from tests.support.waiting import until

BUILD = "cmake -B build -DCMAKE_C_COMPILER_LAUNCHER=ccache >/dev/null && cmake --build build -j4 >/dev/null"
TEST = 'ctest --test-dir build -I "$((MATRIX_N + 1)),,{shards}" --output-junit "$PWD/report-$MATRIX_N.xml"'
CMAKE = """\
cmake_minimum_required(VERSION 3.21)
project(app C)
file(GLOB sources src/*.c)
add_executable(app ${{sources}})
enable_testing()
foreach(number RANGE 1 {tests})
  add_test(NAME test_${{number}} COMMAND app)
endforeach()
"""


async def verdict_seconds(rig, name, run_file):
    began = time.time()
    await rig.post(name, {}, files={posting.RUN_FILE: json.dumps({"name": name, **run_file})})
    await until(lambda: (check := rig.check(f"runferry: {name}")) and check.conclusion, seconds=1800)
    check = rig.check(f"runferry: {name}")
    assert check.conclusion == "success", check.summary
    return check.updated_at - began


async def gap_seconds(rig, folder, name, files, megabytes):
    """With `rerun: failed`, for which the build also lists its files."""
    size = (megabytes << 20) // max(files, 1) + 1
    write = f"mkdir o; head -c {megabytes}M /dev/zero | split -a 5 -b {size} - o/; sync"
    jobs = {
        "build": {"run": f"{write if files else 'true'}; date +%s.%N >{folder}/built"},
        "test": {"workspace": "build", "run": f"date +%s.%N >{folder}/started"},
    }
    await verdict_seconds(rig, name, {"rerun": "failed", "jobs": jobs})
    return float((folder / "started").read_text()) - float((folder / "built").read_text())


def project(files, shards):
    sources = {
        f"src/f{n}.c": f'#include <stdio.h>\nint f{n}(void) {{ return puts("{n}"); }}\n'
        for n in range(files - 1)
    }
    return sources | {"CMakeLists.txt": CMAKE.format(tests=4 * shards), **changed_line("first")}


def changed_line(word):
    return {"src/main.c": f'const char *word = "{word}";\nint main(void) {{ return 0; }}\n'}


def write_files(checkout, files):
    for name, text in files.items():
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).write_text(text)


def pipeline(shards, in_allocation):
    build = {"env": {"CCACHE_DIR": "${{ job.cache }}/ccache"}, "cpus-per-node": 4, "run": BUILD}
    test = matrix(
        shards, workspace="build", run=TEST.format(shards=shards), tests="report-${{ matrix.n }}.xml"
    )
    shared = {"allocations": {"a": {"cpus-per-node": 2 * shards}}, "defaults": {"allocation": "a"}}
    return {"jobs": {"build": build, "test": test}} | (shared if in_allocation else {})


async def runner_seconds(lab, checkout, shards):
    """It cleans as actions/checkout does, has a runner for every shard, and loses no time to GitHub."""
    env = {"PATH": os.defpath, "SLURM_CONF": lab.env["SLURM_CONF"], "CCACHE_DIR": f"{checkout}.ccache"}
    sbatch = (lab.wrappers.folder / "sbatch", "--wait", "--output=/dev/null", f"--chdir={checkout}")
    began, test = time.time(), TEST.format(shards=shards)
    await run("rm", "-rf", checkout / "build")
    await run(*sbatch, "-c4", "--wrap", BUILD, env=env)
    await asyncio.gather(
        *(run(*sbatch, "--wrap", test, env=env | {"MATRIX_N": str(n)}) for n in range(shards))
    )
    return time.time() - began


async def measure(files=20_000, megabytes=2000, sources=300, shards=8, hold_seconds=60, repeats=3):
    async with open_lab() as lab, open_rig(lab.target(distant=True)) as rig:
        folder, checkout = lab.open_folder("times"), lab.open_folder("checkout")
        await rig.start()
        gaps = [
            [await gap_seconds(rig, folder, f"gap-{count}-{n}", count, megabytes) for count in (0, files)]
            for n in range(repeats)
        ]
        empty, large = map(statistics.median, zip(*gaps, strict=True))
        show(
            "Start after a large build, beyond an empty one",
            large - empty,
            "s",
            1,
            f"{large:.2f} s, {empty:.2f} s",
        )

        async def both(name, changes, in_allocation=False):
            rig.github.repo.commit(changes)
            write_files(checkout, changes)
            ours = await verdict_seconds(rig, name, pipeline(shards, in_allocation))
            return ours, await runner_seconds(lab, checkout, shards)

        await both("cold", project(sources, shards))
        times = [await both(f"idle-{n}", changed_line(n)) for n in range(repeats)]
        ours, runner = map(statistics.median, zip(*times, strict=True))
        show(
            "Verdict on an idle cluster, after a runner's",
            ours - runner,
            "s",
            5,
            f"{ours:.1f} s, {runner:.1f} s",
        )

        (lab.wrappers.folder / "sbatch").write_text(
            f'#!/bin/sh\nexec /usr/bin/sbatch --begin=now+{hold_seconds} "$@"\n'
        )
        ours, runner = await both("held", changed_line("held"), in_allocation=True)
        show(
            "Verdict with a queue, as a share of a runner's",
            ours / runner,
            "",
            0.5,
            f"{ours:.1f} s, {runner:.1f} s",
        )


if __name__ == "__main__":
    main(measure)
