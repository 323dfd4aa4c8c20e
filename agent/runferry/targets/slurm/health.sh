if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
    bash -c "$rf_node_check"
else # one task on each node, whatever the job's own layout of tasks is
    unset ${!SLURM_NTASKS_PER_*} ${!SLURM_CPUS_PER_*} SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_DISTRIBUTION
    PATH=$PATH:$RUNFERRY_SLURM_PATH timeout -k 5 "$rf_srun_seconds" srun --overlap --mpi=none \
        --nodes="$count" --ntasks="$count" ${names:+"--nodelist=$names"} --ntasks-per-node=1 --export=ALL --wait=0 \
        bash -c "$rf_node_check" </dev/null || echo "runferry: the health check could not be run on every node" >&2
fi
