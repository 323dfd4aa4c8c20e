#!/bin/bash
# The srun that a step's commands find. The step already holds its share, so the tasks overlap with it on its nodes.
# Slurm cannot be told which CPUs and GPUs those are. So the tasks get all, and nested_task.sh narrows that down.
job=${0%/bin/srun} callers=${GITHUB_OUTPUT%/*}
[ ! -e "$callers/bin/srun" ] || job=$callers # a build may have noted this path for a later job, as CMake does
mark=${job%/job}
. "$job/values.sh" || exit
[ "$SLURM_JOB_ID" = "$rf_whole_id" ] || exec "$rf_real_srun" "$@" # in a job that the step has submitted
if [[ $rf_has_ranks && " $* " != *" --overlap "* ]]; then
    echo "runferry: $rf_launch_hint" >&2
    exit 1
fi
options=(--overlap --immediate=20 "--job-name=${mark##*/}")
if [ "$SLURM_JOB_NODELIST" != "$rf_whole" ]; then
    others=$(scontrol show hostnames "$rf_whole" | grep -vxF "$(scontrol show hostnames "$SLURM_JOB_NODELIST")")
    options+=(${others:+"--exclude=${others//$'\n'/,}"})
fi
((rf_gpus)) || options+=(--gres=none)
((rf_gpus && rf_gpus == rf_all_gpus)) || options+=("--task-prolog=$job/nested_task.sh")
# Without a number of tasks, newer releases start as many as the whole allocation has CPUs for.
[ "$SLURM_NTASKS" ] || unset SLURM_CPUS_PER_TASK
unset SLURM_TASK_PROLOG SLURM_GPUS_PER_NODE
: >"$job/nested"
exec "$rf_real_srun" "${options[@]}" "$@"
