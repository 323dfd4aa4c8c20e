# How srun starts a job's tasks. rf_srun holds its words, and stays empty for a job that needs no srun.
rf_srun=() rf_container_needs_srun=''

rf_choose_srun() { # Slurm 22.05 to 23.02 do not hand sbatch's --cpus-per-task on to srun
    if [[ $rf_container_needs_srun && $rf_launches_once ]]; then
        rf_srun=(srun --export=ALL --nodes=1 --ntasks=1 --ntasks-per-node=1 "--cpus-per-task=$SLURM_CPUS_ON_NODE")
    elif [[ $rf_container_needs_srun || $rf_has_ranks ]]; then
        rf_srun=(srun --kill-on-bad-exit=1 --export=ALL ${rf_cpus_per_task:+"--cpus-per-task=$rf_cpus_per_task"})
    elif [[ $rf_launches_once && $rf_cpus_per_task ]]; then
        export SRUN_CPUS_PER_TASK=$rf_cpus_per_task
    fi
}

# For a `run` that srun starts once for each task.
rf_prepare_ranks() {
    [ "$rf_output_pattern" ] || rf_srun+=(--open-mode=append "--output=$rf_dir/out/rank-%t${rf_array:+-of-task-%a}.log")
    rf_after+=" rf_first_failure" rf_log_start=$(wc -c <"$rf_dir/out/$rf_log")
}

# A task's own srun would wait for room that the tasks never give up. So the tasks get one that waits only briefly.
rf_offer_srun() {
    [ "$rf_has_ranks" ] || return 0
    local bin=$rf_dir/job/bin.$rf_part
    local text='#!/bin/bash\n[ "$SLURM_JOB_ID" != %q ] || set -- --immediate=3 "$@"\nexec %q "$@"\n' # a later job may call it
    # shellcheck disable=SC2059
    mkdir -p "$bin" && printf "$text" "$SLURM_JOB_ID" "$(command -v srun)" >"$bin/srun" || exit
    chmod +x "$bin/srun"
    rf_srun+=(env "PATH=$bin:$PATH") rf_after+=" rf_explain_nested_srun"
}

# srun gives the highest code, which is that of the tasks it ended. The log names the one that failed.
rf_first_failure() {
    [ "$rf_code" != 0 ] || return
    local line
    line=$(tail -c "+$((rf_log_start + 1))" "$rf_dir/out/$rf_log" | grep -a -m 1 '^srun: error: .*: task')
    [[ ! $line =~ Exited\ with\ exit\ code\ ([1-9][0-9]?|1[0-9][0-9]|2[0-4][0-9]|25[0-5])$ ]] || rf_code=${BASH_REMATCH[1]}
}

rf_explain_nested_srun() {
    [ "$rf_code" != 0 ] || return
    ! tail -qc 8192 "$rf_dir"/out/*.log | grep -aq '^srun: error: Unable to create step.*busy' ||
        echo "runferry: $rf_launch_hint"
}

# For the health check: one task on each node, whatever the job's own layout of tasks is. Call it in a subshell.
rf_on_nodes() { # COUNT NAMES COMMAND...
    local count=$1 names=$2
    shift 2
    [ "$SLURM_JOB_NUM_NODES" != 1 ] || exec "$@"
    unset "${!SLURM_NTASKS_PER_@}" "${!SLURM_CPUS_PER_@}" SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_DISTRIBUTION
    PATH=$PATH:$rf_slurm_path timeout -k 5 $((rf_health_seconds + 30)) srun --overlap --mpi=none \
        --nodes="$count" --ntasks="$count" ${names:+"--nodelist=$names"} --ntasks-per-node=1 --export=ALL --wait=0 \
        "$@" </dev/null || echo "runferry: the health check could not be run on every node" >&2
}
