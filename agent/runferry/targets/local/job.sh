# A local target's part of a batch script. rf_start_program is tasks.py, which stands in for srun.
rf_identify() { rf_id=$RUNFERRY_CLAIM; }
rf_on_each_node() { "$@"; }

rf_prepare() {
    unset RUNFERRY_CLAIM
    export RUNFERRY_NODES=$rf_nodes RUNFERRY_HEAD=127.0.0.1
}

rf_before_launch() { # after `setup`, which may put Slurm on the PATH
    rf_launcher=()
    if [ "$rf_starts_own_tasks" ]; then
        [ -z "$rf_launches_once" ] || rf_start_program+=(--stop-at-failure)
        rf_stand_in_for_slurm
    elif ((rf_nodes * rf_tasks > 1)); then
        rf_stand_in srun "echo runferry: $(printf %q "$rf_launch_hint") >&2; exit 1"
        rf_launcher=("${rf_start_program[@]}" --stop-at-failure --open-mode=append "--output=$rf_dir/out/rank-%t.log")
    fi
}

rf_launch() { exec "${rf_launcher[@]}" "$@"; }

# On a login node Slurm's real commands would start jobs that runferry knows nothing of, or take the
# made-up job id for that of someone's job.
rf_stand_in_for_slurm() {
    local name nodes=localhost node refusal='echo "${0##*/}: not available on a local target" >&2; exit 1'
    rf_stand_in srun "exec $(printf '%q ' "${rf_start_program[@]}")\"\$@\""
    rf_stand_in scontrol 'case "$1 $2" in "show hostname"*) echo "${3:-$SLURM_JOB_NODELIST}" | tr , "\n"; exit; esac; '"$refusal"
    for name in sbatch salloc scancel; do rf_stand_in "$name" "$refusal"; done
    for ((node = 1; node < rf_nodes; node++)); do nodes+=,localhost; done
    export SLURM_JOB_ID=$rf_id SLURM_SUBMIT_DIR=$rf_work SLURM_JOB_NODELIST=$nodes
    export SLURM_JOB_NUM_NODES=$rf_nodes SLURM_NNODES=$rf_nodes SLURM_NTASKS=$((rf_nodes * rf_tasks))
}

rf_stand_in() { # NAME TEXT
    local bin=$rf_dir/job/bin
    mkdir -p "$bin" && printf '#!/bin/bash\n%s\n' "$2" >"$bin/$1" && chmod +x "$bin/$1" || exit
    [[ $PATH == "$bin":* ]] || export PATH=$bin:$PATH
}
