# What the watchdog needs of Slurm.
rf_all_nodes=${SLURM_JOB_NUM_NODES:-1} # for a step, those of its allocation

rf_scheduler_end() { # asked again when it is near, since a suspension or an administrator can move it
    local job
    job=$(PATH=$PATH:$rf_slurm_path SLURM_TIME_FORMAT=%s timeout 10 scontrol show job "$SLURM_JOB_ID" 2>/dev/null)
    [[ ! $job =~ \ EndTime=([0-9]+) ]] || echo "${BASH_REMATCH[1]}"
}

# One task on each node, which takes nothing from the job's own. If srun cannot start them, this node is served alone.
rf_on_all_nodes() (
    if ((rf_all_nodes > 1)); then
        job=$SLURM_JOB_ID
        for name in "${!SLURM_@}" "${!SRUN_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done
        PATH=$PATH:$rf_slurm_path timeout -k 1 25 srun --jobid="$job" --overlap --mpi=none --quiet --job-name=runferry \
            --nodes="$rf_all_nodes" --ntasks="$rf_all_nodes" --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 \
            --export=ALL --chdir=/ --input=none "$BASH" -c "$(declare -f "${rf_node_functions[@]}"); \"\$@\"" bash "$@" \
            &>/dev/null && exit
    fi
    "$@"
)
rf_node_functions=(rf_write_stacks rf_end_processes rf_processes rf_print_stacks rf_has_signal rf_python_stack_file
    rf_python_stack rf_stack_by_debugger rf_print_line rf_is_python rf_abort_other_pythons)
