# SLURM_IMMEDIATE makes a task's own srun give up when the job has no room left. This adds what to do about it.
rf_after+=" rf_explain_nested_step"
rf_explain_nested_step() {
    [ "$rf_code" != 0 ] || return
    ! tail -qc 8192 "$rf_dir"/out/*.log | grep -aq '^srun: error: Unable to create step.*busy' ||
        echo "runferry: $rf_launch_hint"
}
