# What differs for a step. Its allocation runs this batch script, and only its srun takes CPUs and GPUs.
rf_starts_later=1

rf_choose_srun() {
    local cpus=$rf_cpus_per_task names left exclude=''
    if [ -z "$cpus" ]; then # those that go with its GPUs
        cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sort -n | head -n 1)
        cpus=${cpus%%(*}
        cpus=$((cpus * rf_gpus / rf_all_gpus / rf_tasks))
    fi
    for names in "${rf_avoid[@]}"; do # the first list without which the allocation still has enough nodes
        left=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -cvxF "${names//,/$'\n'}")
        ((left < rf_nodes)) || exclude=${exclude:-$names}
    done
    export RUNFERRY_NODES=$rf_nodes RUNFERRY_ADDRESSES=''
    # Slurm chooses the step's nodes later, so its tasks get the addresses of all, and pick the first one's.
    ((rf_nodes == 1)) || RUNFERRY_ADDRESSES=$(scontrol --oneliner show node "$SLURM_JOB_NODELIST" |
        sed -n 's/^NodeName=\([^ ]*\).* NodeAddr=\([^ ]*\).*/ \1=\2/p' | tr -d '\n')
    # srun would take these for what the step asks, but they describe the whole allocation.
    unset SLURM_NTASKS SLURM_NPROCS CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_GPUS \
        "${!SLURM_NTASKS_PER_@}" "${!SLURM_GPUS_PER_@}" "${!SLURM_CPUS_PER_@}" "${!SLURM_MEM_PER_@}" SLURM_TRES_PER_TASK
    chmod u+x "$rf_dir/job/placed.sh"
    rf_srun=(srun --kill-on-bad-exit=1 --export=ALL --quiet --exact "--prolog=$rf_dir/job/placed.sh")
    rf_srun+=(${exclude:+"--exclude=$exclude"} "--cpus-per-task=$((cpus ? cpus : 1))" "${rf_step_options[@]}")
}

# A step has no nodes until it has run. So it is checked only after a failure, and its allocation before.
rf_on_each_node() {
    [ ! -s "$rf_dir/job/nodes" ] || rf_on_nodes "$(wc -l <"$rf_dir/job/nodes")" "$(paste -sd, "$rf_dir/job/nodes")" "$@"
}
