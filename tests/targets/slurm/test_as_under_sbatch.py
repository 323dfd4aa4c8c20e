"""Each script runs twice, through runferry and under plain sbatch, and must report the same."""

import asyncio
import os

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("patient_with_slurm")]


@pytest.fixture
def run_both(slurm_here, cluster_folder):
    """Returns the run through runferry, and the `seen.txt` that the script wrote alike in both."""

    async def run_both(script, files=None):
        files = {"ci/job.sub": script, **(files or {})}
        repository = cluster_folder / "plain"
        for name, text in files.items():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_text(text)
        environment = {"PATH": os.defpath, "SLURM_CONF": os.environ["SLURM_CONF"]}
        sbatch = await asyncio.create_subprocess_exec(
            "sbatch", "--wait", "--quiet", "ci/job.sub", cwd=repository, env=environment
        )
        run = await slurm_here.run(script=script, files=files)
        assert run.outcome.exitcode == await sbatch.wait(), run.log
        [plain] = repository.rglob("seen.txt")
        collected, _ = await slurm_here.collect(run, "**/seen.txt")
        assert collected == {str(plain.relative_to(repository)): plain.read_bytes()}, run.log
        return run, plain.read_text()

    return run_both


async def test_a_script_can_read_and_move_its_default_output_file(run_both):
    run, seen = await run_both("""#!/bin/bash
mv "slurm-$SLURM_JOB_ID.out" moved.out
echo out; echo FAILED >&2; srun echo step
cp moved.out seen.txt
! grep -q FAILED moved.out
""")
    assert seen == run.log == "out\nFAILED\nstep\n"
    assert run.outcome.conclusion == "failure"


async def test_each_task_of_an_array_has_its_default_output_file(run_both):
    run, seen = await run_both("""#!/bin/bash
#SBATCH --array=3-4%1
echo "task $SLURM_ARRAY_TASK_ID"
cat "slurm-${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID.out" >>seen.txt
""")
    assert seen == "task 3\ntask 4\n"
    assert run.streams == {"task 3": b"task 3\n", "task 4": b"task 4\n"}


@pytest.mark.parametrize("options", ["", "-J train -o logs/%x-%j.txt", "--chdir=logs -e err.txt"])
async def test_the_paths_that_slurm_tells_a_script_work(run_both, options):
    script = f"""#!/bin/bash
#SBATCH {options}
ask() {{ scontrol show job "$SLURM_JOB_ID" | sed -n "s/^ *$1=//p"; }}
echo printed
{{
    cat "$(dirname "$(ask Command)")/beside.txt"
    cmp "$(ask Command)" "$0" && echo the script
    [ "$(ask WorkDir)" -ef . ] && [ "$(squeue -h -j "$SLURM_JOB_ID" -o %Z)" -ef . ] && echo the folder
    cat "$(ask StdOut)"
    realpath --relative-to="$SLURM_SUBMIT_DIR" "$(ask StdOut)" | tr -d 0-9
}} >seen.txt
"""
    run, seen = await run_both(script, {"ci/beside.txt": "beside\n", "logs/.keep": ""})
    assert seen.startswith("beside\nthe script\nthe folder\nprinted\n")
    assert run.log == "printed\n"


async def test_a_requeued_script_resumes_in_its_folder_and_its_earlier_files_count(run_both, slurm_here):
    run, seen = await run_both("""#!/bin/bash
#SBATCH --requeue
echo "run ${SLURM_RESTART_COUNT:-0}" | tee -a seen.txt
[ -z "$SLURM_RESTART_COUNT" ] || { cat "slurm-$SLURM_JOB_ID.out" >>seen.txt; exit; }
echo failure >first.xml
scontrol requeue "$SLURM_JOB_ID"; sleep 600
""")
    assert seen == "run 0\nrun 1\nrun 1\n"
    assert [line for line in run.log.splitlines() if line.startswith("run ")] == ["run 0", "run 1"]
    assert (await slurm_here.collect(run, "*.xml"))[0] == {"first.xml": b"failure\n"}


async def test_each_signal_reaches_the_script_once_and_its_children_only_with_full(run_both):
    _, seen = await run_both("""#!/bin/bash
for name in INT USR1 HUP; do trap "echo $name >>seen.txt; got=1" $name; done
send() {
    got=; scancel "$@" "$SLURM_JOB_ID"
    for _ in {1..200}; do [ "$got" ] || sleep 0.05; done
    for _ in {1..10}; do sleep 0.05; done # a second delivery would come in this time
}
(trap 'touch child' USR1; touch ready; while :; do sleep 0.05; done) &
until [ -e ready ]; do sleep 0.05; done
scancel() { (trap '' USR1; command scancel "$@"); }
send --batch --signal=INT
send --batch --signal=USR1
[ ! -e child ] || echo "the child, too early" >>seen.txt
send --full --signal=USR1
until [ -e child ]; do sleep 0.05; done
send --batch --signal=USR1
send --batch --signal=HUP
kill $!
""")
    assert seen.split() == ["INT", "USR1", "USR1", "USR1", "HUP"]


async def test_a_scripts_srun_overwrites_its_output_file(run_both):
    _, seen = await run_both("#!/bin/sh\nsrun -o seen.txt echo one; srun -o seen.txt echo two\n")
    assert seen == "two\n"
