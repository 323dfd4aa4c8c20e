# The body of a shared allocation. It runs the batch script of each step that the daemon names in steps/,
# oldest first. Each of those asks Slurm for its share with srun, and waits there until there is room.
rf_prepare() { :; } # each step makes its own environment
rf_before_launch() { :; }
rf_launch() {
    local -A pids=() cancelled_at=() signalled_at=()
    local entry mark busy_at=$SECONDS unplaced most_unplaced=16
    shopt -s nullglob
    trap 'wait; exit 143' TERM
    while ((SECONDS - busy_at < rf_idle_seconds)); do
        unplaced=0
        for mark in "${!pids[@]}"; do
            busy_at=$SECONDS
            if ! kill -0 "${pids[$mark]}" 2>/dev/null; then
                rf_reap_step "$mark"
            elif [ ! -e "$rf_dir/../$mark/job/step" ]; then
                ((++unplaced))
            fi
        done
        for entry in "$rf_dir"/steps/cancel.*; do rf_cancel_step "${entry##*.}"; done
        for entry in "$rf_dir"/steps/[0-9]*; do
            ((unplaced++ < most_unplaced)) || break
            mark=${entry##*.} busy_at=$SECONDS
            rm -- "$entry" && [ ! -L "$rf_dir/../$mark/claim" ] || continue
            (trap - INT QUIT; cd "$rf_dir/../$mark" && exec setsid "$BASH" "$PWD/job/batch.sh" >>out/main.log 2>&1) &
            pids[$mark]=$!
        done
        command -p sleep 0.1
    done
    echo "runferry: no step came for $rf_idle_seconds seconds, so the allocation ends"
}

# A script that was killed leaves no marker of its end, so this writes one for it.
rf_reap_step() {
    local out=$rf_dir/../$1/out code ends
    wait "${pids[$1]}"
    code=$?
    kill -TERM -- "-${pids[$1]}" 2>/dev/null
    ends=("$out"/exited.* "$out"/stopped.*)
    [ "${ends[*]}" ] || : >"$out/stopped.0.0.$code.0"
    unset "pids[$1]"
}

# Tasks get SIGTERM and ten seconds. After that srun gets SIGTERM, at which it has Slurm kill them.
rf_cancel_step() {
    local pid=${pids[$1]} step=$rf_dir/../$1/job/step
    [ "$pid" ] || { rm -f -- "$rf_dir/steps/cancel.$1"; return; }
    [ "${signalled_at[$1]}" != "$SECONDS" ] || return
    signalled_at[$1]=$SECONDS
    if [ -z "${cancelled_at[$1]}" ] && [ -s "$step" ]; then
        kill -TERM "$pid"
        PATH=$PATH:$rf_slurm_path timeout 30 scancel --signal=TERM "$SLURM_JOB_ID.$(<"$step")" &
    fi
    local waited=$((SECONDS - ${cancelled_at[$1]:=$SECONDS}))
    if ((waited > 120)); then
        kill -KILL -- "-$pid"
    elif ((waited > 10)) || [ ! -s "$step" ]; then
        kill -TERM -- "-$pid"
    fi
}
