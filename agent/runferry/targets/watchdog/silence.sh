# shellcheck shell=sh
# Tells when a job has gone silent. These functions run in a shell of their own, beside the job's tasks.
# They need rf_stamp, a file's name; rf_logs, the folder of its own logs; and rf_work, its workspace.
# rf_log_rules and rf_log_roots describe its `logs`, one to a line.

rf_nap() { sleep "$1" & wait $!; } # a trap can end it

rf_start_counting() { # SECONDS of silence that matter
    rf_quiet=0 rf_tick=$(($1 < 50 ? $1 / 10 + 1 : 5))
    touch "$rf_stamp"
}

# Brings rf_quiet up to date after a nap. It counts naps and not the clock, so a suspension is no silence.
rf_count_silence() {
    rf_nap "$rf_tick"
    rf_quiet=$((rf_quiet + rf_tick))
    if rf_wrote_own_log || rf_wrote_other_log || rf_is_excused; then
        rf_quiet=0
        touch "$rf_stamp"
    fi 2>/dev/null
}

rf_wrote_own_log() {
    for rf_file in "$rf_logs"/*.log; do # opening a file makes NFS look again
        # shellcheck disable=SC3013
        [ -f "$rf_file" ] && true <"$rf_file" && [ "$rf_file" -nt "$rf_stamp" ] && return
    done
    return 1
}

rf_wrote_other_log() (
    [ "$rf_log_rules" ] && cd "$rf_work" || exit
    command -v find >/dev/null && command -v awk >/dev/null || exit 0 # without them, silence cannot be known
    set -f
    IFS='
'
    # shellcheck disable=SC2086
    find $rf_log_roots -type f -newer "$rf_stamp" | matching "$rf_log_rules" | grep -q .
)

rf_say_silence() { printf '\nrunferry: stopping the job, which has been silent for %s seconds\n' "$1"; }
