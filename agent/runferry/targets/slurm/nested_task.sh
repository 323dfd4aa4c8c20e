#!/bin/bash
# Slurm runs this before each task of a step's own srun, and carries out what it prints.
# It gives the task the CPUs and GPUs that the step holds on this node.
PATH=/usr/bin:/bin:$PATH
. "${0%/*}/values.sh" || exit
[ "$SLURM_JOB_ID" = "$rf_whole_id" ] || exit 0 # in a job that the step has submitted
: 2>/dev/null >"${0%/*}/nested" # for step.sh, if the srun was not nested_srun.sh
if grep -qs . "${0%/*}/room" && ! grep -qE "(^|,)$SLURMD_NODENAME(,|\$)" "${0%/*}/room"; then
    echo "print runferry: $SLURMD_NODENAME is not one of this job's nodes. In an allocation, call srun without a path."
    exit 1
fi
until share=$(grep -sh -m 1 "^$SLURMD_NODENAME " "${0%/*}"/launched.0.0/*) || [ "$share" ]; do
    ((SECONDS < 60)) || exit 1
    sleep 0.1
done
read -r _ _ _ cpus own <<<"$share"
taskset -cp "$cpus" "$SLURM_TASK_PID" &>/dev/null
[[ $own || $SLURM_STEP_GPUS ]] || exit 0

IFS=, read -ra given <<<"$SLURM_STEP_GPUS"
if ((${#given[@]} < rf_all_gpus)); then
    echo "print runferry: this job has only some of its allocation's GPUs, so its srun cannot ask for GPUs." \
        "Leave out --gres and the --gpus options: each task sees the job's own."
    exit 1
fi
for name in CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK; do
    IFS=, read -ra visible <<<"${!name}" # a cgroup may give them other numbers than Slurm's, in the same order
    kept=''
    for index in "${!visible[@]}"; do [[ ,$own, != *,${given[index]:-none},* ]] || kept+=,${visible[index]}; done
    [ -z "${!name}" ] || echo "export $name=${kept#,}"
done
echo "export SLURM_STEP_GPUS=$own"
echo "export SLURM_GPUS_ON_NODE=$rf_gpus"
