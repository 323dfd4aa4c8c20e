# shellcheck disable=SC2086 # lists of signals and of process ids are split on purpose
# The watchdog of a batch job. It runs beside the tasks, on the node that runs the batch script.

# A scheduler's file may replace these.
rf_on_all_nodes() { ("$@"); }     # runs one of the functions of stacks.sh or of this file
rf_scheduler_end() { :; }         # prints when the scheduler will end the job, in seconds since 1970
rf_is_excused() { rf_is_pulling; } # whether the job has a good reason to be silent

rf_watchers='' rf_stacks=''
rf_start_watchdog() {
    rf_stacks=$rf_dir/job/stacks.$rf_part.$rf_run rf_mark=${rf_dir##*/}${rf_array:+.$rf_part}
    export rf_mark rf_running=${rf_silence_seconds:+$rf_stacks-running} # for task.sh
    [ -z "$rf_running" ] || mkdir -p "$rf_running"
    rf_in_background rf_watch_limit
    [ -z "$rf_silence_seconds" ] || rf_in_background rf_watch_silence
    rf_after+=" rf_stop_watchdog"
}

rf_in_background() {
    (
        trap '' TERM $rf_signals
        trap 'kill $! 2>/dev/null; exit' TERM
        PATH=$PATH:/usr/bin:/bin
        "$1"
    ) &
    rf_watchers+=" $!"
}

rf_stop_watchdog() {
    if [ -e "$rf_stacks-silent" ]; then
        rf_code=124
        wait "${rf_watchers##* }" # until it has ended every process
    fi
    kill $rf_watchers 2>/dev/null
    [[ $rf_code == 0 && $rf_how != stopped ]] || rf_show_stacks
}

# At its time limit a job gets a signal that ends most processes at once, so their stacks are taken shortly before.
# They reach the log only if the job then does not pass.
rf_watch_limit() {
    local lead=$((rf_limit_seconds < 60 ? rf_limit_seconds / 4 + 1 : 15)) end left
    left=$((rf_limit_seconds - SECONDS - lead))
    left=$((left > 30 ? 30 : left)) # the scheduler is not asked about a short job
    while ((left > 0)); do
        rf_nap $left
        end=$(rf_scheduler_end)
        if [ "$end" ]; then left=$((end - $(date +%s) - lead)); else left=$((rf_limit_seconds - SECONDS - lead)); fi
    done
    [ ! -e "$rf_dir/out/started.$rf_part.$rf_run" ] || rf_take_stacks # a step may still wait for room
}

rf_watch_silence() {
    local rf_logs=$rf_dir/out rf_stamp=$rf_stacks-stamp
    until rf_has_started; do rf_nap 1; done
    rf_start_counting "$rf_silence_seconds"
    while ((rf_quiet < rf_silence_seconds)); do rf_count_silence; done
    rf_take_stacks
    rf_say_silence "$rf_quiet"
    rf_show_stacks
    : >"$rf_stacks-silent"
    rf_on_all_nodes rf_end_processes "$rf_mark"
}

# Each node's tasks leave a file once they have their image and their turn.
rf_has_started() {
    local files=("$rf_running"/*)
    [ -e "${files[0]}" ] && { [ -z "$rf_has_ranks" ] || ((${#files[@]} >= RUNFERRY_NODES)); }
}

# An image that the job itself asked for. pyxis says when it is done, and Apptainer then goes by another name.
rf_is_pulling() {
    local pid
    tail -qn 1 "$rf_logs"/*.log | grep -aq 'pyxis: importing ' && return
    for pid in $(rf_processes "$rf_mark"); do grep -Eqx 'apptainer|singularity|enroot' "/proc/$pid/comm" && return; done
    return 1
}

rf_take_stacks() {
    rm -f "$rf_stacks".*
    rf_on_all_nodes rf_write_stacks "$rf_stacks" "$rf_mark"
}

rf_show_stacks() {
    [ "$rf_stacks" ] || return 0
    local file shown=$rf_stacks-shown.$BASHPID
    for file in "$rf_stacks".*; do # two shells may get here at once, and only one of them can move a file
        [ -f "$file" ] && [ ! -L "$file" ] && command -p mv "$file" "$shown" 2>/dev/null &&
            echo && command -p cat "$shown"
    done
}

# ---- These run on each node ----

rf_write_stacks() { # FILE MARK
    set -C # one host may play several nodes
    { rf_print_stacks "$2" >"$1.$(uname -n)"; } 2>/dev/null
    return 0
}

rf_end_processes() { # MARK
    local pid tries=0
    rf_abort_other_pythons "$1"
    for pid in $(rf_processes "$1"); do kill -TERM "$pid"; done 2>/dev/null
    while [ "$(rf_processes "$1")" ] && ((tries++ < 5)); do sleep 1; done
    for pid in $(rf_processes "$1"); do kill -KILL "$pid"; done 2>/dev/null
    return 0
}
