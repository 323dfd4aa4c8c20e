# For a step of a shared allocation. srun would take these for what the step asks, but they describe the whole.
rf_cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sort -n | head -n 1)
rf_cpus=${rf_cpus%%(*}
unset SLURM_NTASKS SLURM_NPROCS CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_GPUS \
    ${!SLURM_NTASKS_PER_*} ${!SLURM_GPUS_PER_*} ${!SLURM_CPUS_PER_*} ${!SLURM_MEM_PER_*} SLURM_TRES_PER_TASK
chmod u+x "$rf_dir/job/placed.sh"

# Slurm chooses the step's nodes later, so its tasks get the addresses of all, and pick the first one's.
rf_list_addresses() {
    export RUNFERRY_ADDRESSES=$(scontrol --oneliner show node "$SLURM_JOB_NODELIST" |
        sed -n 's/^NodeName=\([^ ]*\).* NodeAddr=\([^ ]*\).*/ \1=\2/p' | tr -d '\n')
}

# Takes the first list of nodes without which the allocation still has enough for the step.
rf_exclude=
rf_avoid_nodes() { # NAME,NAME...
    local left=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -cvxF "${1//,/$'\n'}")
    ((left < RUNFERRY_NODES)) || rf_exclude=${rf_exclude:-$1}
}
