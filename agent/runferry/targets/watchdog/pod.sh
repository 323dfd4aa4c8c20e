# shellcheck shell=sh
# The watchdog of a pod. It runs beside the tasks, in the job's container.

start_watchdog() { # SECONDS that the job may run
    echo $$ >"$rf_state/pid"
    # As in batch.sh, the stacks are taken shortly before the limit, and reach the log only if the job does not pass.
    (sleep $(($1 - ($1 < 60 ? $1 / 4 + 1 : 15))) && take_stacks) >/dev/null 2>&1 &
    [ "$rf_silence_seconds" ] && mkfifo "$rf_state/pipe" || return 0
    # A pod cannot read its own log, so all output passes through a file that is emptied again and again.
    (trap '' TERM && exec tee -a "$rf_state/recent.log" <"$rf_state/pipe") &
    exec >"$rf_state/pipe" 2>&1
    watch_silence >/dev/null 2>&1 &
}

# A pod of several cannot know whether the others are silent too. kubernetes/silence.py asks them all.
watch_silence() {
    rf_logs=$rf_state rf_stamp="$rf_state/stamp" rf_work=$rf_workspace
    rf_start_counting "$rf_silence_seconds"
    until [ "$rf_quiet" -ge "$rf_silence_seconds" ] && [ "${RUNFERRY_NODES:-1}" = 1 ]; do
        rf_count_silence
        [ "$rf_quiet" != 0 ] || { : >"$rf_state/recent.log" && touch "$rf_stamp"; }
        echo "$rf_quiet" >"$rf_state/quiet"
    done
    take_stacks
    end_silent_job "$rf_quiet"
}

offer_stacks() { rf_offer_stacks /runferry/scripts pod "$rf_silence_seconds"; }

rf_is_excused() { false; } # its image was there before it started

show_stacks() { [ ! -s "$rf_state/stacks" ] || { echo && cat "$rf_state/stacks"; }; }

# ---- The daemon runs these too ----

seconds_silent() { cat "$rf_state/quiet" 2>/dev/null || :; }

take_stacks() { rf_print_stacks pod >"$rf_state/stacks"; }

end_silent_job() { # SECONDS
    rf_say_silence "$1" >"$rf_state/pipe"
    echo 124 >>"$rf_state/failed"
    rf_abort_other_pythons pod
    read -r pid <"$rf_state/pid" && kill -TERM "$pid"
}
