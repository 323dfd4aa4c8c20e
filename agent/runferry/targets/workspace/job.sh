# The first act: a submit that lands after the daemon gave it up must not run.
ln -s "$rf_id" "$rf_dir/claim" 2>/dev/null
if [ "$(readlink "$rf_dir/claim")" != "$rf_id" ]; then
    echo "runferry: this attempt was withdrawn, or $rf_dir cannot be written on $HOSTNAME" >&2
    exit 1
fi

rf_how=exited rf_work=$rf_dir/work
rf_mark_end() {
    local code=$? size
    size=$(wc -c <"$rf_dir/out/$rf_log")
    : >"$rf_dir/out/$rf_how.$rf_part.$rf_run.$code.$((size))"
}
trap rf_mark_end EXIT
trap 'rf_how=stopped; exit 143' TERM
: >"$rf_dir/out/started.$rf_part.$rf_run"
if [ "$rf_run" != 0 ]; then
    echo "runferry: the job was requeued, and starts again (run $((rf_run + 1)))"
    [ "$rf_array" ] || rf_work=$rf_work.$rf_run
fi

# Every file of the copy gets the same time, which is now. job/checkout keeps it, and the job starts only
# when the file system's clock has passed it. So that exact time tells the copy from what the job writes.
rf_check_out() {
    local suffix=${rf_work##*/work} tries=0
    local stamp=$rf_dir/job/checkout$suffix ready=$rf_dir/job/ready$suffix
    (set -C; : >"$stamp") 2>/dev/null # the tasks of an array share the first one's
    touch -r "$stamp" "$stamp" || return # rounds it, where `touch` is less exact than the file system
    [ -d "$rf_work" ] || rf_unpack "$stamp" || return
    while echo >"$ready" && [ ! "$ready" -nt "$stamp" ] && ((tries++ < 100)); do command -p sleep 0.02; done
}

# Makes the work folder, which appears only when it is complete. Nothing in it counts as the job's own.
rf_unpack() {
    local copy=$rf_work.$rf_part.partial
    [ "$rf_source" ] || { mkdir -p "$rf_work"; return; }
    mkdir -p "$copy" &&
        tar -xzf "$rf_source" -C "$copy" --strip-components=1 --no-same-owner &&
        find "$copy" ! -type d -exec touch -h -r "$1" {} + || return
    [ "$rf_array" ] || { mv "$copy" "$rf_work"; return; }
    mv -T "$copy" "$rf_work" 2>/dev/null || rm -rf "$copy" # another task was first
}

# Undoes what login files and `setup` may have done to the shell itself.
rf_plain_shell() {
    set +Cefux +o pipefail
    unset IFS
}

# Waits for the command that was last put in the background, passing on the signals meant for a batch script.
rf_follow() {
    local signal
    rf_child=$!
    trap 'rf_how=stopped rf_woken=1' TERM
    for signal in $rf_signals; do
        trap "rf_woken=1; [ $signal != TERM ] || rf_how=stopped; kill -$signal $rf_child" "$signal"
    done
    rf_beside
    rf_woken=1
    while [ "$rf_woken" ]; do
        rf_woken=
        wait "$rf_child"
        rf_code=$?
    done
}
rf_beside() { :; }
rf_helpers= rf_after= rf_passed=$rf_dir/job/passed.$rf_part.$rf_run

# The inner shell's last act: runs the job's command. It writes to a pipe, as `>/dev/stderr` would empty a file.
rf_supervise() {
    local step relay tries=0
    exec 9> >(trap '' TERM $rf_signals; PATH=/usr/bin:/bin:$PATH; exec cat)
    relay=$!
    (trap - INT QUIT; exec >&9 2>&1 9>&-; "$@") &
    exec 9>&-
    rf_follow
    [ -z "$rf_helpers" ] || wait $rf_helpers
    # Not for long: what the job left running may hold the pipe open.
    while kill -0 "$relay" 2>/dev/null && ((tries++ < 40)); do command -p sleep 0.05; done
    for step in $rf_after; do "$step"; done
    [ "$rf_code" != 0 ] || : >"$rf_passed"
    exit "$rf_code"
}

# The outer shell's last act. Login files and `setup` ran in the inner one, so its 0 alone proves nothing.
rf_conclude() {
    rf_follow
    [ "$rf_code" = 0 ] || exit "$rf_code"
    if [ "$rf_how" = stopped ] && [[ " $rf_signals " != *" TERM "* ]]; then
        echo "runferry: the job was told to stop (SIGTERM, or its own kill 0), so its exit code of 0 does not count" >&2
        exit 143
    fi
    [ ! -e "$rf_passed" ] || exit 0
    echo 'runferry: the job did not pass; `setup` or a login file hid that with exit, exec or a trap' >&2
    exit 1
}
