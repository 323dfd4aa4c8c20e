# Tells a job's own failure from the cluster's: srun could not launch its tasks, or it was preempted.

# Each node's tasks leave a file before they run anything, in slurm/task.sh. The name has the number of srun's try.
rf_expect_tasks() {
    rf_proofs=$rf_dir/job/launched.$rf_part.$rf_run rf_tries=0
    mkdir -p "$rf_proofs" || exit
    rf_mounts+=("$rf_proofs:$rf_proofs")
    export rf_proof=$rf_proofs/0
}

# Succeeds if srun failed before any task had started, and is worth another try.
rf_should_relaunch() {
    [[ $rf_proof && $rf_code != 0 && $rf_how != stopped ]] || return
    local node missing=0
    for ((node = 0; node < RUNFERRY_NODES; node++)); do # a folder in a file's place also stops a task that comes late
        [ -e "$rf_proof.$node" ] || ! mkdir "$rf_proof.$node" 2>/dev/null || ((++missing))
    done
    ((missing)) || return
    if ((missing < RUNFERRY_NODES)); then # 233 is srun's code for a node that it cannot reach
        [ "$rf_code" != 233 ] && rf_can_launch || rf_give_up_launching
        return 1
    elif ! rf_can_launch; then
        rf_await_slurm || return
    elif ((rf_tries > 0)) || [ "$rf_has_entrypoint" ]; then
        return 1 # the fault lies in the job's options or its image
    fi
    echo "runferry: no task had started, so srun is tried again"
    rf_proof=$rf_proofs/$((++rf_tries)) rf_log_start=$(wc -c <"$rf_dir/out/$rf_log")
}

rf_await_slurm() {
    echo "runferry: Slurm cannot start tasks for now. The job waits for up to $rf_launch_patience seconds"
    : "${rf_launch_deadline:=$((SECONDS + rf_launch_patience))}"
    while [ "$rf_how" != stopped ]; do
        ((SECONDS < rf_launch_deadline)) || { rf_give_up_launching; break; }
        command -p sleep 2
        ! rf_can_launch || return 0
    done
    return 1
}

rf_give_up_launching() {
    rf_blame_cluster unlaunched
    rf_log_start=$(wc -c <"$rf_dir/out/$rf_log") # so that no task's code replaces this one
}

# Whether a task that needs nothing starts on each of the job's nodes.
rf_can_launch() (
    job=$SLURM_JOB_ID names=$(cat "$rf_dir/job/room" 2>/dev/null)
    for name in "${!SLURM_@}" "${!SRUN_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done
    exec timeout -k 1 30 srun --jobid="$job" --overlap --mpi=none --gres=none --mem=0 --chdir=/ --job-name=runferry \
        --nodes="$RUNFERRY_NODES" --ntasks="$RUNFERRY_NODES" --ntasks-per-node=1 ${names:+"--nodelist=$names"} true
) </dev/null &>/dev/null

# In the grace time of a preemption only the tasks get a signal, and accounting later forgets that it happened.
# So the job asks. This also sets rf_state, if Slurm answers.
rf_is_preempted() {
    local job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID} said
    said=$(PATH=$PATH:$rf_slurm_path SLURM_TIME_FORMAT=%s timeout 15 squeue --noheader --all --states=all \
        --jobs="${job:-$SLURM_JOB_ID}" --Format=State,PreemptTime,StartTime 2>/dev/null)
    [[ $said =~ ^([A-Z_]+)\ +(N/A|None|([0-9]+))\ +([0-9]*) ]] || return
    rf_state=${BASH_REMATCH[1]}
    [ "${BASH_REMATCH[3]}" ] && ((BASH_REMATCH[3] >= BASH_REMATCH[4]))
}

rf_review() { rf_review_preemption; }
rf_review_preemption() {
    [[ $rf_how != stopped || $rf_term_is_notice ]] && rf_is_preempted || return 0
    echo "runferry: the job was preempted, so its exit code of $rf_code does not count"
    rf_blame_cluster preempted
}
