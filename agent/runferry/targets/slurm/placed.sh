#!/bin/sh
# srun runs this once the step has its CPUs and GPUs.
echo "$SLURM_STEP_ID" >"${0%/*}/step"
if [ "$SLURM_JOB_NODELIST" = "$SLURMD_NODENAME" ]; then
    echo "$SLURMD_NODENAME"
else # Slurm 22.05 has not yet set SLURM_STEP_NODELIST
    timeout 5 squeue --noheader --steps="$SLURM_JOB_ID.$SLURM_STEP_ID" --format=%N | xargs -r scontrol show hostnames
fi >"${0%/*}/nodes" 2>/dev/null
: >"${0%/*}/../out/started.0.0"
