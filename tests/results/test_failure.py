"""Logs that the lab cannot produce. All are imitated. test_causes_on_the_lab.py runs real programs."""

import io

import pytest

from runferry.model.data.outcome import Findings, Outcome
from runferry.results.check_text import job_output, summary_output
from runferry.results.failure import SEARCHED_BYTES, find_failure
from runferry.results.reports.places import RepositoryFiles
from runferry.trust.masking import Masker
from tests.support.replies import SUBMISSION, a_job, a_request

NOISE = "E0000 Unable to register cuDNN factory: ERROR\nhost NCCL INFO plugin not found\n"
STEP_LIMIT = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***"


def traceback(error, prefix="", frames=1):
    frame = ['  File "train.py", line 9, in step', '    raise Wrapper("ERROR: no")']
    lines = ["Traceback (most recent call last):", *frame * frames, error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def failure(log, **options):
    return find_failure(io.BytesIO(log.encode()), **options)


LOGS = {
    "start-up chatter": (NOISE, ""),
    "a label of srun": (
        traceback("ValueError: shapes", "3: ")
        + "0: step\n" * 60
        + "0: NCCL error: remote process exited\nsrun: error: n1: task 0: Exited with exit code 1\n",
        "rank 3: ValueError: shapes",
    ),
    "a peer that exits sooner": (
        traceback("KeyError: 'x'", "[rank 2] ")
        + traceback("RuntimeError: Connection reset by peer", "[rank 0] ")
        + "srun: error: n1: task 0: Exited with exit code 1\n",
        "rank 2: KeyError: 'x'",
    ),
    "a peer that is printed sooner, in the same stream": (
        "[n2][[44923,1],2][btl_tcp.c:559] recv(19) failed: Connection reset by peer (104)\n"
        "[n2:71] *** Process received signal ***\n[n2:71] Signal: Segmentation fault (11)\n"
        "srun: error: n2: task 3: Segmentation fault\n",
        "rank 3: Signal: Segmentation fault (11)",
    ),
    "a peer's warning in a box": (
        f"{'-' * 74}\nWARNING: Open MPI failed to TCP connect to a peer MPI process.\n\n"
        f"  Error:      Operation now in progress (115)\n{'-' * 74}\n[n2:71] Signal: Segmentation fault (11)\n",
        "Signal: Segmentation fault (11)",
    ),
    "an abort because of a peer": (
        "recv failed: Connection reset by peer\nAborted (core dumped)\n",
        "recv failed: Connection reset by peer",
    ),
    "a silent rank": (
        "[rank 0] ERROR: no answer\nsrun: error: n2: task 3: Exited with exit code 5\n",
        "rank 3: failed first",
    ),
    "Open MPI": (
        "MPI_ABORT was invoked on rank 2 in communicator MPI_COMM_WORLD\nwith errorcode 3.\n",
        "rank 2: MPI_ABORT was invoked on rank 2 in communicator MPI_COMM_WORLD",
    ),
    "a harmless error long before": (
        "ERROR: pip's resolver\n" + "step\n" * 90_000 + "CUDA out of memory.\n",
        "CUDA out of memory.",
    ),
    "a handled error before a crash": (
        traceback("OSError: retrying") + "step\n" * 3 + "Segmentation fault (core dumped)\n",
        "Segmentation fault (core dumped)",
    ),
    "a handled import": (
        traceback("ImportError: no apex") + "accuracy 0.3 is too low\n",
        "Last output: accuracy 0.3 is too low",
    ),
    "a wrapper's own words": (traceback("KeyError: 1") + "ERROR: training failed\n", "KeyError: 1"),
    "cleaning up": (
        traceback("KeyError: 1") + "runferry: line 2 failed with code 1: python a.py\nrm: No such file\n",
        "KeyError: 1",
    ),
    "Slurm's memory limit": (
        "slurmstepd: error: Detected 1 oom-kill event(s)",
        "slurmstepd: error: Detected 1 oom-kill event(s)",
    ),
    "Intel Fortran": (
        "forrtl: severe (174): SIGSEGV\nImage   PC   Routine\nmodel.x  00000000004181DA  advect_\n",
        "forrtl: severe (174): SIGSEGV",
    ),
    "NCCL's watchdog": (
        "[Rank 1] Watchdog caught collective operation timeout\nTo avoid data inconsistency, we stop\n"
        "terminate called after throwing an instance of 'E'\nAborted\n",
        "[Rank 1] Watchdog caught collective operation timeout",
    ),
    "vLLM's worker": (
        traceback("ValueError: no KV cache", "(EngineCore_0 pid=7) ERROR 01-02 10:00:00 [core.py:700] ")
        + traceback("RuntimeError: Engine core initialization failed. See root cause above."),
        "ValueError: no KV cache",
    ),
    "srun's task is MPICH's proxy": (
        "halo: Assertion `n' failed.\n[proxy:0:0@n1] main (pmip.c:169): demux engine error\n"
        "srun: error: n1: task 0: Exited with exit code 7\n",
        "halo: Assertion `n' failed.",
    ),
    "srun's word on a signal": (
        "max error: 1.2e-09\nsrun: error: n2: task 1: Segmentation fault\n",
        "rank 1: srun: error: n2: task 1: Segmentation fault",
    ),
    "a measurement": ("L2 ERROR = 3e-07\nmax error: 0.5\nFAILED: 0\n", "Last output: FAILED: 0"),
    "an error that the program outlived": ("ERROR: no cache\n" + "step\n" * 9, "Last output: step"),
    "a table between rules": (f"{'-' * 74}\nmean  1.0  2.0\n{'-' * 74}\n", "Last output: mean 1.0 2.0"),
    "a launcher that was told to stop": (
        traceback("KeyError: 1") + "W0102 api.py:7] Received 15 death signal\n" + traceback("OSError: late"),
        "KeyError: 1",
    ),
    "a requeue after the scheduler's signal": (
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO PREEMPTION ***\n"
        "runferry: the job was requeued, and starts again (run 2)\n" + traceback("KeyError: 1"),
        "KeyError: 1",
    ),
    "a script that outlived its step": (f"{STEP_LIMIT}\n" + traceback("KeyError: 1"), "KeyError: 1"),
    "a script that failed with its step": (f"step\n{STEP_LIMIT}\n", STEP_LIMIT),
    "a compiler's error long before make ends": (
        "a.c:1:1: error: no\nERROR: retrying\n" + "cc -c b.c\n" * 500 + "make: *** [all] Error 2\n",
        "a.c:1:1: error: no",
    ),
    "numbers that are no ranks": ("12: Test failed\n", "Last output: 12: Test failed"),
}


@pytest.mark.parametrize(("log", "error"), LOGS.values(), ids=LOGS)
def test_the_error_that_ended_the_job_is_named(log, error):
    assert failure(log).error == error


def test_a_job_that_hung_is_described_by_its_last_output():
    log = traceback("OSError: retrying") + "test_a.py::test_hang "
    assert failure(log, hung=True).error == "Last output: test_a.py::test_hang"


@pytest.mark.parametrize(
    "signal",
    [
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-02T10:00:00 DUE TO TIME LIMIT ***",
        "[2027-01-02T10:00:00.001] error: *** STEP 7.0 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***",
        "runferry: stopping the job",
    ],
)
def test_what_is_printed_after_the_schedulers_signal_is_never_the_cause(signal):
    log = (
        f"[rank 0] step 7\n{signal}\n"
        + traceback("RuntimeError: late", "[rank 0] ")
        + traceback("OSError: late")
    )
    found = failure(log, hung=True)
    assert found.error == "rank 0: Last output: step 7" and "late" not in found.excerpt


@pytest.mark.parametrize(
    ("log", "error", "place"),
    [
        (
            "/nfs/ci/work/src/a.c:3:1: error: no\nmake: *** [a.o] Error 1\n",
            "src/a.c:3:1: error: no",
            ("src/a.c", 3),
        ),
        ("../src/a.c(4): error: no\n", "src/a.c(4): error: no", ("src/a.c", 4)),
        (
            "error[E0308]: mismatched types\n --> src/a.c:5:1\n",
            "error[E0308]: mismatched types",
            ("src/a.c", 5),
        ),
        (traceback("KeyError: 1"), "KeyError: 1", ("train.py", 9)),
        ("/usr/include/a.h:3:1: error: no\n", "/usr/include/a.h:3:1: error: no", None),
        ("src/a.c:3:1: warning: odd\nSegmentation fault\n", "Segmentation fault", None),
    ],
)
def test_an_error_is_placed_in_the_repository_and_annotated(log, error, place):
    found = failure(log, sources=lambda: RepositoryFiles(["src/a.c", "train.py", "a.h"]))
    assert (found.error, found.place) == (error, place)
    job = a_job("build", "failure", findings=Findings(error=found.error, error_place=found.place))
    annotations = job_output(a_request([job]), job, "", 200).annotations
    assert [(each.path, each.line) for each in annotations] == ([place] if place else [])


def test_only_the_end_of_a_long_log_is_searched():
    filler = (" " + "x" * 9999 + "\n") * (SEARCHED_BYTES // 9000)
    assert "early" not in "".join(failure("FATAL: early\n" + filler)[:3])


def test_a_secret_that_a_control_character_hid_is_masked_before_any_cut():
    found = failure(
        f"ValueError: {'x' * 275} hunt\0er22-and-more\n", mask=Masker(["hunter22-and-more"]).mask_text
    )
    assert found.error.endswith("***") and "hunt" not in found.excerpt


def test_ten_long_tracebacks_keep_their_ends_and_a_check_gives_the_command_to_run_by_hand():
    found = failure(traceback("ValueError: shapes", frames=140))
    findings = Findings(error=found.error, first_error=found.excerpt, failed_command="Line 2 failed: make")
    outcome = Outcome(conclusion="failure", cause="job", reason="Exited with code 1")
    jobs = [a_job(f"j{n}", "failure", outcome=outcome, findings=findings) for n in range(10)]
    request = a_request(jobs, "failure", SUBMISSION.model_copy(update={"vars": {"A": "it's $x"}}))
    private = request.origin.repository.model_copy(update={"private": True})
    origin = request.origin.model_copy(update={"repository": private})
    request.intent = request.intent.model_copy(update={"origin": origin})
    assert summary_output(request, 200).summary.count("\nValueError: shapes\n```") == 10
    own = job_output(request, jobs[3], "", 200)
    assert own.title == "Failed: ValueError: shapes"
    assert own.summary.splitlines()[2] == "Line 2 failed: make"
    assert """\nrunferry try ci.yml --only j3 --target dgx --keep --var 'A=it'"'"'s $x'\n""" in own.summary


def test_the_command_to_run_by_hand_names_the_secrets_of_the_jobs_upstream_too():
    jobs = [a_job(name, "failure") for name in ("build", "test", "other")]
    for job, needs in zip(jobs, [(), ("build",), ()], strict=True):
        job.spec = job.spec.model_copy(update={"needs": needs, "secrets": (job.spec.key.upper(),)})
    summary = job_output(a_request(jobs, "failure"), jobs[1], "", 200).summary
    assert "--only test --target dgx --keep --secret TEST --secret BUILD\n" in summary


def test_a_public_repositorys_command_names_its_vars_without_their_values():
    job = a_job("a", "failure")
    request = a_request([job], "failure", SUBMISSION.model_copy(update={"vars": {"HOST": "db.internal"}}))
    summary = job_output(request, job, "", 200).summary
    assert ' --var "HOST=$HOST"\n' in summary and "db.internal" not in summary
