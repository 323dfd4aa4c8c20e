# The body of a shared allocation. It runs the batch script of each step that the daemon names in steps/, oldest
# first. A step gets its files ready, writes what it needs to job/wants, and waits until job/room names its nodes.
# Slurm could do that waiting, but it wakes only a few of the sruns that wait, and lets them start in a grace time.
rf_before_launch() { :; }
rf_prepare() { # each step makes its own environment
    [ "$rf_run" = 0 ] || { rf_blame_cluster requeued; exit "$rf_code"; } # it would find the steps of its first run
}

rf_launch() {
    local -A pids=() shapes=() taken=() cancelled_at=() signalled_at=()
    local hosts=() free_cpus=() free_gpus=() free_megabytes=() waiting=() is_closing='' has_news=''
    local entry mark busy_at
    PATH=$PATH:$rf_slurm_path
    shopt -s nullglob
    trap 'wait; exit 143' TERM
    rf_count_room
    busy_at=$SECONDS
    while ((${#pids[@]} || SECONDS - busy_at < rf_idle_seconds)); do # SECONDS also counts a suspension
        for mark in "${!pids[@]}"; do
            busy_at=$SECONDS
            kill -0 "${pids[$mark]}" 2>/dev/null || rf_reap_step "$mark"
        done
        for entry in "$rf_dir"/steps/cancel.*; do rf_cancel_step "${entry##*.}"; done
        if [ -z "$is_closing" ]; then
            rf_start_steps
            rf_give_room
        elif ((${#taken[@]} == 0)); then
            return
        fi
        command -p sleep 0.05
    done
    echo "runferry: no step came for $rf_idle_seconds seconds, so the allocation ends"
}

rf_count_room() {
    local item copy cpus sockets cores
    mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST" || echo "$SLURM_JOB_NODELIST")
    for item in ${SLURM_JOB_CPUS_PER_NODE//,/ }; do # as in 8(x2),16
        [[ $item =~ ^([0-9]+)(\(x([0-9]+)\))?$ ]]
        for ((copy = 0; copy < ${BASH_REMATCH[3]:-1}; copy++)); do
            free_cpus+=("${BASH_REMATCH[1]}") free_gpus+=("$rf_gpus") free_megabytes+=("$rf_megabytes")
        done
    done
    read -r cpus sockets cores < <(timeout 15 sinfo --noheader --all --exact --nodes="${hosts[0]}" --format='%c %X %Y')
    export RUNFERRY_THREADS=${SLURM_THREADS_PER_CORE:-$((cpus > 0 && cpus > sockets * cores ? cpus / sockets / cores : 1))}
}

# Only some steps of each size get ready ahead of their turn, since all of them do that on this node.
rf_start_steps() {
    local -A ahead=()
    local entry mark shape
    for mark in "${waiting[@]}"; do ahead[${shapes[$mark]}]+=x; done
    for entry in "$rf_dir"/steps/[0-9]*; do # TIME.SIZE.MARK
        mark=${entry##*.} shape=${entry%.*} shape=${shape##*.}
        ((${#ahead[$shape]} < 16)) || continue
        rm -- "$entry" && [ ! -L "$rf_dir/../$mark/claim" ] || continue
        (trap - INT QUIT; cd "$rf_dir/../$mark" && exec setsid "$BASH" "$PWD/job/batch.sh" >>out/main.log 2>&1) &
        pids[$mark]=$! shapes[$mark]=$shape ahead[$shape]+=x waiting+=("$mark") busy_at=$SECONDS
    done
}

rf_give_room() {
    local mark nodes cpus gpus megabytes excluded chosen names index left=() has_asked=''
    if [ "$has_news" ]; then # a step has ended, perhaps because of a preemption
        has_news='' has_asked=1
        ! rf_is_preempted || { is_closing=1; return; }
    fi
    for mark in "${waiting[@]}"; do
        [ "${pids[$mark]}" ] || continue
        left+=("$mark") chosen=() names=''
        [ -s "$rf_dir/../$mark/job/wants" ] && read -r nodes cpus gpus megabytes excluded <"$rf_dir/../$mark/job/wants" || continue
        cpus=$(((cpus + RUNFERRY_THREADS - 1) / RUNFERRY_THREADS * RUNFERRY_THREADS))
        for index in "${!hosts[@]}"; do
            ((${#chosen[@]} < nodes && free_cpus[index] >= cpus && free_gpus[index] >= gpus)) &&
                ((free_megabytes[index] >= megabytes)) && [[ ,$excluded, != *,${hosts[index]},* ]] || continue
            chosen+=("$index") names+=,${hosts[index]}
        done
        if ((${#chosen[@]} < nodes)); then
            ((${#taken[@]} == 0)) || continue
            chosen=("${!hosts[@]}") names='' # it does not fit the empty allocation, so srun gets to say why
        fi
        [ "$has_asked" ] || ! rf_is_preempted || { is_closing=1; return; }
        has_asked=1
        echo "${names#,}" >"$rf_dir/../$mark/job/room" || continue
        taken[$mark]="$cpus $gpus $megabytes ${chosen[*]}"
        rf_count_share "$mark" -1
        unset "left[${#left[@]} - 1]"
    done
    waiting=("${left[@]}")
}

rf_count_share() { # MARK SIGN
    local cpus gpus megabytes indices index
    read -r cpus gpus megabytes indices <<<"${taken[$1]}"
    for index in $indices; do
        ((free_cpus[index] += $2 * cpus, free_gpus[index] += $2 * gpus, free_megabytes[index] += $2 * megabytes))
    done
}

# A script that was killed, or found the workspace full, leaves no marker of its end. This writes one for it.
rf_reap_step() {
    local out=$rf_dir/../$1/out code ends
    wait "${pids[$1]}"
    code=$?
    kill -TERM -- "-${pids[$1]}" 2>/dev/null
    ends=("$out"/exited.* "$out"/stopped.*)
    [ "${ends[*]}" ] || [ ! -d "$out" ] || : 2>/dev/null >"$out/stopped.0.0.$code.0" || return
    rf_count_share "$1" 1
    unset "pids[$1]" "taken[$1]"
    has_news=1
}

# Tasks get SIGTERM and ten seconds. After that srun gets SIGTERM, at which it has Slurm kill them.
rf_cancel_step() {
    local pid=${pids[$1]} step=$rf_dir/../$1/job/step
    [ "$pid" ] || { rm -f -- "$rf_dir/steps/cancel.$1"; return; }
    [ "${signalled_at[$1]}" != "$SECONDS" ] || return
    signalled_at[$1]=$SECONDS
    if [ -z "${cancelled_at[$1]}" ] && [ -s "$step" ]; then
        kill -TERM "$pid"
        timeout 30 scancel --signal=TERM "$SLURM_JOB_ID.$(<"$step")" &
    fi
    local waited=$((SECONDS - ${cancelled_at[$1]:=$SECONDS}))
    if ((waited > 120)); then
        kill -KILL -- "-$pid"
    elif ((waited > 10)) || [ ! -s "$step" ]; then
        kill -TERM -- "-$pid"
    fi
}
