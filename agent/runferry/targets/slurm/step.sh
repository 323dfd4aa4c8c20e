# What differs for a step. Its allocation runs this batch script, and only its srun takes CPUs and GPUs.
rf_starts_later=1 rf_marker_patience=300 # its markers are all that the daemon knows of it
# An allocation that hands out room says how many CPUs a core has. In any other, srun itself waits for room.
rf_threads=$RUNFERRY_THREADS
unset RUNFERRY_THREADS

rf_choose_srun() {
    rf_choose_cpus
    rf_choose_nodes
    export RUNFERRY_NODES=$rf_nodes RUNFERRY_TASKS=$rf_tasks_per_node RUNFERRY_GPUS=$rf_gpus rf_is_batch_like=1 rf_hold=''
    # srun would take these for what the step asks, but they describe the whole allocation.
    unset SLURM_NTASKS SLURM_NPROCS CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_GPUS \
        "${!SLURM_NTASKS_PER_@}" "${!SLURM_GPUS_PER_@}" "${!SLURM_CPUS_PER_@}" "${!SLURM_MEM_PER_@}" SLURM_TRES_PER_TASK
    rf_srun=(srun --kill-on-bad-exit=1 --export=ALL --quiet --exact "--job-name=$rf_job_name" "--nodes=$rf_nodes")
    rf_srun+=("--ntasks=$((rf_nodes * rf_tasks))" "--ntasks-per-node=$rf_tasks" "--cpus-per-task=$rf_cpus")
    rf_srun+=("--mem=${rf_megabytes}M" ${rf_excluded:+"--exclude=$rf_excluded"}) # with 0 it reserves none
    if ((rf_gpus)); then rf_srun+=("--gpus-per-node=$rf_gpus"); else rf_srun+=(--gres=none); fi
    if [ "$rf_has_ranks" ]; then
        rf_is_batch_like=''
    elif [ -z "$rf_image_name" ]; then
        rf_srun+=(--mpi=none) # as for a batch script, whose own mpirun must not find itself in an MPI job
        ((rf_nodes == 1)) || { rf_hold=$rf_dir/job/hold; : >"$rf_hold"; } || exit
    fi
    rf_after+=" rf_note_start${rf_hold:+ rf_prefer_scripts_code}"
}

# srun gives the highest code. A task that was to hold a node has 143 if the script failed before that task was up.
rf_prefer_scripts_code() {
    local code
    [ "$rf_code" != 143 ] || ! read -r code <"$rf_hold.code" || rf_code=$code
} 2>/dev/null

# Sets rf_cpus, for each task. Slurm hands out whole cores, and is slow to wake an srun that waits for part of one.
rf_choose_cpus() {
    local threads=${rf_threads:-1} all rounded
    all=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sort -n | head -n 1)
    all=${all%%(*}
    # One that names no CPUs gets the cores that go with its GPUs.
    rf_cpus=${rf_cpus_per_task:-$((all * rf_gpus / rf_all_gpus / threads * threads / rf_tasks))}
    ((rf_cpus)) || rf_cpus=1
    rounded=$(((rf_cpus + threads - 1) / threads * threads))
    ((rf_cpus * rf_tasks % threads == 0 || rf_tasks > 1 || rounded > all)) || rf_cpus=$rounded
}

rf_choose_nodes() {
    local names left
    rf_excluded=''
    for names in "${rf_avoid[@]}"; do # the first list without which the allocation still has enough nodes
        left=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -cvxF "${names//,/$'\n'}")
        ((left < rf_nodes)) || rf_excluded=${rf_excluded:-$names}
    done
}

# The job's own srun is nested_srun.sh, which keeps it within the step's share.
rf_offer_srun() {
    local bin=$rf_dir/job/bin rf_real_srun rf_whole=$SLURM_JOB_NODELIST rf_whole_id=$SLURM_JOB_ID
    rf_real_srun=$(type -P srun)
    declare -p rf_real_srun rf_whole rf_whole_id >>"$rf_dir/job/values.sh"
    mkdir -p "$bin" && ln -s ../nested_srun.sh "$bin/srun" && chmod u+x "$rf_dir"/job/nested_*.sh || exit
    rf_srun+=(env "PATH=$bin:$PATH" "rf_nested_task=$rf_dir/job/nested_task.sh")
}

rf_launch() {
    local names=''
    exec {rf_never}<> <(:)
    if [ "$rf_threads" ]; then
        until echo "$rf_nodes $((rf_cpus * rf_tasks)) $rf_gpus $rf_megabytes $rf_excluded" >"$rf_dir/job/wants"; do
            rf_pause 5
        done
        until [ -s "$rf_dir/job/room" ]; do rf_pause 0.05; done
        read -r names <"$rf_dir/job/room"
    fi
    # The tasks get the addresses of all nodes, and pick the first one's.
    export RUNFERRY_ADDRESSES=''
    ((rf_nodes == 1)) || RUNFERRY_ADDRESSES=$(scontrol --oneliner show node "${names:-$SLURM_JOB_NODELIST}" |
        sed -n 's/^NodeName=\([^ ]*\).* NodeAddr=\([^ ]*\).*/ \1=\2/p' | tr -d '\n')
    local srun=$BASHPID
    rf_keep_time "$srun" &>/dev/null &
    exec {rf_never}>&-
    rf_redirect
    exec srun ${names:+"--nodelist=$names"} "${rf_srun[@]:1}" "$@"
}

rf_pause() { read -r -t "$1" -u "$rf_never" _; } # it starts no process, since many steps may be waiting

# Marks the start, and has the step ended at its time limit. Only run time counts: a suspension stops this process
# too, and so shows as one long pause. The clock is the node's uptime, which nobody sets.
rf_keep_time() { # SRUN_PID
    local before now hundredths=0
    until rf_note_start; do
        kill -0 "$1" || return
        rf_pause 0.05
    done
    [ "$rf_run_seconds" ] || return
    while read -r now _ </proc/uptime && now=$((10#${now/./})) && kill -0 "$1"; do
        ((now - ${before:=$now} > 200)) || ((hundredths += now - before))
        ((hundredths < rf_run_seconds * 100)) || break
        before=$now
        rf_pause 0.2
    done
    kill -0 "$1" && rf_take_stacks
    kill -0 "$1" && rf_put "out/fault.0.0.timeout" && rf_put "../$rf_allocation/steps/cancel.${rf_dir##*/}"
}

# Passes on what a task has said of the step in step_task.sh. It fails if none has started.
# Each task names all nodes, since one that fails at once has the others killed before they can say anything.
rf_note_start() {
    local file id nodes=''
    for file in "$rf_proof".*; do
        [ -f "$file" ] && read -r _ id nodes _ <"$file" && break
    done
    [[ $nodes || $rf_code == 0 ]] || return
    [[ $nodes != *[,[]* ]] || nodes=$(scontrol show hostnames "$nodes")
    [ -z "$nodes" ] || echo "$nodes" >"$rf_dir/job/nodes"
    echo "$id" >"$rf_dir/job/step"
    [ -e "$rf_dir/out/started.0.0" ] || { rf_put out/timed && rf_put out/started.0.0; }
}

# Slurm changes a job's state before it signals it. So if the allocation still runs, the step ended by itself.
rf_review() {
    [ ! -e "$rf_dir/job/nested" ] || rf_end_nested_sruns
    rf_review_preemption
    [[ -z $rf_state || $rf_state == RUNNING ]] || rf_how=stopped
}

# Their tasks would outlive the step, and use the GPUs of the next one.
# Most of those sruns have the step's name. The tasks of one with a name of its own are known by their variables.
rf_end_nested_sruns() (
    PATH=$PATH:$rf_slurm_path
    timeout 15 squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%i %j' |
        sed -n "s/ ${rf_dir##*/}\$//p" | xargs -r timeout 15 scancel --quiet --signal=KILL
    rf_node_functions+=(rf_kill_tasks)
    rf_on_all_nodes rf_kill_tasks "${rf_dir##*/}" "$SLURM_JOB_ID"
)

rf_kill_tasks() { # MARK JOB_ID. A job that the step has submitted may have its mark too, and is spared
    local pid
    for pid in $(rf_processes "$1"); do
        ! grep -qzx "SLURM_JOB_ID=$2" "/proc/$pid/environ" || kill -KILL "$pid"
    done 2>/dev/null
    return 0
}

# A step has no nodes until it has run. So it is checked only after a failure, and its allocation before.
rf_on_each_node() {
    [ ! -s "$rf_dir/job/nodes" ] || rf_on_nodes "$(wc -l <"$rf_dir/job/nodes")" "$(paste -sd, "$rf_dir/job/nodes")" "$@"
}
