# Slurm's part of a batch script: who the job is, and where it runs.
rf_identify() {
    [ -z "$RUNFERRY_SENT_PATH" ] || rf_drop_command_variables
    exec >&2 # Slurm's stdout may be a stand-in for the script's own file
    rf_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} rf_array=$SLURM_ARRAY_JOB_ID
    rf_part=${SLURM_ARRAY_TASK_ID:-0} rf_run=${SLURM_RESTART_COUNT:-0}
    [ -z "$rf_array" ] || rf_log=task-$rf_part.log
    rf_slurm_path=$RUNFERRY_SLURM_PATH
}

# sbatch hands on all of its variables. With --export-file it would also drop the options of plugins.
# The script starts itself again, so that they are gone from /proc too. Values that an image has set stay.
rf_drop_command_variables() {
    [[ $rf_is_in_image && $PATH != "$RUNFERRY_SENT_PATH" ]] || PATH=$rf_job_path
    if [[ -z $rf_is_over_ssh && (-z $rf_is_in_image || $LD_LIBRARY_PATH == "$RUNFERRY_SENT_LD_LIBRARY_PATH") ]]; then
        unset LD_LIBRARY_PATH # it is the daemon's, while over SSH it is the job user's own
    fi
    unset RUNFERRY_SENT_PATH RUNFERRY_SENT_LD_LIBRARY_PATH "${rf_command_variables[@]}"
    exec "$BASH" "$0"
}

rf_prepare() {
    export RUNFERRY_NODES=$SLURM_JOB_NUM_NODES RUNFERRY_HEAD=$HOSTNAME
    unset RUNFERRY_SLURM_PATH
    [ -z "$rf_is_in_image" ] || return 0
    rf_find_slurm
    if ((RUNFERRY_NODES > 1)) && [[ $(scontrol show node "$SLURMD_NODENAME") =~ NodeAddr=([^[:space:]]+) ]]; then
        RUNFERRY_HEAD=${BASH_REMATCH[1]}
    fi
}

rf_find_slurm() { command -v srun >/dev/null || PATH=$PATH:$rf_slurm_path; }

rf_before_launch() {
    if [ -z "$rf_is_in_image" ]; then # `setup` may have undone both
        [ -z "$rf_enroot_logins" ] || rf_use_enroot_logins
        rf_find_slurm
        [ "$rf_image_name" ] || rf_offer_sbatch
    fi
    rf_act_as_submitted
    rf_choose_srun
    [ -z "$rf_has_ranks" ] || rf_prepare_ranks
    ((${#rf_srun[@]} == 0)) || rf_expect_tasks
    [ "$rf_image_name" ] || rf_offer_srun
}

rf_launch() {
    rf_redirect
    exec "${rf_srun[@]}" "$@"
}

rf_node_name() { echo "$SLURMD_NODENAME"; }
rf_on_each_node() { rf_on_nodes "$SLURM_JOB_NUM_NODES" '' "$@"; }
