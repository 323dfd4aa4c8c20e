"""One request of failing jobs on real Slurm and Kubernetes. Each check must lead with the right cause.

Python, pytest, gcc, g++, make, MPICH, srun, the signals and the limits are real. Only torchrun is imitated:
`failing/torchrun.py` starts real processes, and reports on them in the words that torchrun uses.
"""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.stack import stop
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.kubernetes, pytest.mark.tools]

SECRET = "hunter2-hunter2"
FOUR_RANKS = {"nodes": 2, "tasks-per-node": 2}
PYTEST = f"{sys.executable} -m pytest -p no:cacheprovider"
LOCAL_MPI = "UCX_TLS=self,sm mpirun.mpich -launcher fork -hosts 127.0.0.1 -n 2"
# Slurm's shortest is a minute. The job must hang within 26 s, while all the others start too.
SHORT_LIMIT = {"target": "here", "timeout-minutes": 0.6}

# name -> (the job, a pattern for its check's title)
JOBS = {
    "exception": (
        "python3 train.py exception",
        r"^Failed: ValueError: shapes differ$",
    ),
    "deep-traceback": ("python3 train.py deep", r"KeyError: 'layer 14'"),
    "chained": ("python3 train.py chained", r"^Failed: RuntimeError: no checkpoint"),
    "own-class": ("python3 train.py own_class", r"^Failed: Diverged: at step 7"),
    "handled-import": ("python3 train.py nan", r"^Failed: loss is NaN"),
    "missing-module": ("python3 -c 'import apex_'", r"ModuleNotFoundError: No module named 'apex_'"),
    "syntax": ("python3 -c 'def f(:'", r"^Failed: SyntaxError: "),
    "own-words": ("python3 train.py own_words", r"Line 1 failed: .* Last output: accuracy 0.3 is below 0.9"),
    "child": ("python3 train.py child", r"^Failed: ValueError: shapes differ"),
    "pytest": (f"{PYTEST} cases.py -k sum", r"^Failed: cases.py::test_sum: assert 3 == 4$"),
    "pytest-colour": (
        {"run": f"{PYTEST} cases.py -k 'sum or lists' --color=yes --junitxml=r.xml", "tests": "r.xml"},
        r"2 of 2 tests failed: cases.py::test_sum and 1 more: assert 3 == 4",
    ),
    "pytest-import": (f"echo 'import flax_' >test_a.py; {PYTEST} test_a.py", r"No module named 'flax_'"),
    "pytest-hang": (
        {"run": f"{PYTEST} cases.py -v -k hang", **SHORT_LIMIT},
        r"^Timed out: Hit its limit of 0.6 minutes. .* is in `test_hang` \(cases.py:\d+\)$",
    ),
    "python-hang": ({"run": "python3 train.py hang", **SHORT_LIMIT}, r"is in `hang` \(train.py:\d+\)$"),
    "srun-rank": ({"run": "python3 train.py rank_3", **FOUR_RANKS}, r"^Failed: rank 3: ValueError: shapes"),
    "srun-label": ({"script": "labelled.sub"}, r"^Failed: rank 3: ValueError: shapes"),
    "torchrun": ("python3 torchrun.py rank_3_and_peers", r"^Failed: rank 3: ValueError: shapes"),
    "torchrun-signal": ("python3 torchrun.py rank_3_crashes", r"^Failed: rank 3: .*Signal 11 \(SIGSEGV\)"),
    "mpi-abort": (f"mpicc.mpich abort.c\n{LOCAL_MPI} ./a.out", r"^Failed: rank 1: .*MPI_Abort"),
    "mpi-crash": (f"mpicc.mpich abort.c\n{LOCAL_MPI} ./a.out crash", r"Segmentation fault"),
    "gcc": ("gcc -c broken.c", r"^Failed: broken.c:2:\d+: error: .missing. undeclared"),
    "make": ("make -k broken.o abort.o CC=mpicc.mpich", r"^Failed: broken.c:2:\d+: error: "),
    "linker": ("echo 'int f(); int main() { return f(); }' | gcc -xc -", r"undefined reference to .f'"),
    "no-rule": ("make nothing", r"No rule to make target 'nothing'"),
    "cpp-exception": ("g++ crash.cpp\n./a.out throw", r"what\(\): bad shape .*SIGABRT"),
    "assertion": ("g++ crash.cpp\n./a.out assert", r"Assertion .argc == 9' failed"),
    "segfault": ("python3 train.py segfault", r"^Failed: Segmentation fault.*SIGSEGV"),
    "killed": ("python3 train.py killed", r"Killed python3 train.py killed.*SIGKILL"),
    "address-space": ("ulimit -v 500000\npython3 -c 'bytearray(1 << 30)'", r"^Failed: MemoryError"),
    "silent-test": ("echo start\ntest -d /no/data", r"^Failed: Line 2 failed: test -d /no/data$"),
    "secret-in-command": (
        {"run": f'test "$TOKEN" != {SECRET}', "secrets": "TOKEN"},
        r'Line 1 failed: test "\$TOKEN" != \*\*\*',
    ),
    "no-command": ("trian --steps 3", r"^Failed: line 1: trian: command not found"),
    "pod-rank": (
        {
            "run": '[ "$RUNFERRY_RANK" = 3 ] || exec sleep 600; cat /no/data',
            "target": "eks",
            "checkout": False,
            **FOUR_RANKS,
        },
        r"^Failed: rank 3: cat: .*No such file",
    ),
    "pod-memory": (
        {
            # The runtime misses a kill that comes as the container starts or exits.
            "run": "sleep 5; dd if=/dev/zero of=/dev/null bs=200M count=1 || { sleep 5; exit 137; }",
            "target": "eks",
            "checkout": False,
            "memory": "32M",
        },
        r"ran out of memory: its limit is 32Mi",
    ),
    "queue": (
        {"run": "true", "slurm": {"begin": "now+1hour"}, "queue-timeout-minutes": 0.5},
        r"^Timed out: Did not start within its queue limit of 0.5 minutes: .*BeginTime",
    ),
}


async def test_every_failure_leads_with_its_cause(k8s, cluster_folder, stack):
    stack.use(
        here={"kind": "local"}, dgx={"kind": "slurm", "workspace": str(cluster_folder)}, eks=k8s.settings()
    )
    programs = {path.name: path.read_text() for path in Path(__file__).with_name("failing").glob("*.*")}
    common = {"target": "dgx", "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    jobs = {name: common | ({"run": job} if isinstance(job, str) else job) for name, (job, _) in JOBS.items()}
    client = stack.submit(
        json.dumps({"jobs": jobs}), "--secret", "TOKEN", files=programs, env={"TOKEN": SECRET}
    )
    await stack.start()
    assert (await client.ended(300)).code == 1, client.output

    checks = {name: await stack.completed(f"runferry / ci / {name}") for name in JOBS}
    await until(lambda: k8s.has_no("Job"))
    await stop(stack.daemon)  # which gives up its Lease
    wrong = {name: check.title for name, check in checks.items() if not re.search(JOBS[name][1], check.title)}
    assert not wrong, "\n".join(f"{name}: {title}\n{client.log(name)}" for name, title in wrong.items())
    assert client.jobs["srun-rank"]["error"] == "rank 3: ValueError: shapes differ"
    assert re.search(r"::error::srun-rank: failure after \w+.*: rank 3: ValueError", client.stdout)
    assert re.search(r"::error::queue: timed out after waiting [1-9]", client.stdout)
    assert re.search(r"python-hang(?s:.*)waiting for data", client.stdout)
    assert checks["cpp-exception"].summary.splitlines()[2] == "Line 2 failed: ./a.out throw"
    assert f"It ran on {', '.join(client.jobs['srun-rank']['nodes'])}." in checks["srun-rank"].summary

    coloured = checks["pytest-colour"]
    assert len(coloured.annotations) == 2 and "\x1b[31m" in client.stdout
    assert not re.search(r"#x1B|\x1b|\\x1b", f"{coloured.summary}{coloured.text}{coloured.annotations}")
    assert (
        SECRET not in client.output + checks["secret-in-command"].summary + checks["secret-in-command"].text
    )
