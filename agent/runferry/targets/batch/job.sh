# The functions of a batch script. The scheduler's files follow this one, and batch.sh comes last.

# A scheduler's file must define rf_identify, rf_prepare, rf_launch and rf_on_each_node. It may replace these.
rf_before_launch() { :; } # runs after `setup`
rf_beside() { :; }        # runs in the inner shell once the tasks have been started
rf_review() { :; }        # runs in the outer shell once the inner one has ended, and may change rf_code
rf_should_relaunch() { false; }
rf_node_name() { echo "$HOSTNAME"; }

# rf_identify or the scheduler's values may change these.
rf_array='' rf_part=0  # whether it is a task of an array, and which
rf_run=0 rf_resumes='' # how often it was requeued, and whether it then keeps its folder
rf_log=main.log        # where under out/ its output goes
rf_signals=''          # those that the job's script gets when they are sent to this one
rf_starts_later=''     # whether the marker of its start is left to what it runs
rf_term_is_notice=''   # whether the job asked for a SIGTERM ahead of its time limit
rf_marker_patience=10  # for how many seconds it keeps trying to leave its markers on a full disk

rf_how=exited rf_received=() rf_container=() rf_task_shell=bash # dash would drop exported functions, such as `module`
rf_helpers='' rf_after='' # processes to wait for, and functions to call, after the tasks

# A submit that lands after the daemon gave it up must not run.
rf_claim() {
    ln -s "$rf_id" "$rf_dir/claim" 2>/dev/null
    [ "$(readlink "$rf_dir/claim")" != "$rf_id" ] || return 0
    echo "runferry: this attempt was withdrawn, or $rf_dir cannot be written on $HOSTNAME" >&2
    exit 1
}

rf_begin() {
    trap rf_mark_end EXIT
    trap 'rf_how=stopped; exit 143' TERM
    trap 'rf_is_cut=1 rf_woken=1' RTMIN
    [ "$rf_starts_later" ] || : >"$rf_dir/out/started.$rf_part.$rf_run"
    rf_suffix='' rf_unpassed=$rf_dir/job/unpassed.$rf_part.$rf_run
    : >"$rf_unpassed" || exit # a pass removes it, which works on a full disk too
    if [ "$rf_run" != 0 ]; then
        echo "runferry: the job was requeued, and starts again (run $((rf_run + 1)))"
        [ "$rf_resumes" ] || rf_suffix=.$rf_run
    fi
    rf_work=${rf_continues_in:-$rf_dir/work$rf_suffix}
    rf_output=$rf_dir/job/output$rf_suffix rf_summary=$rf_dir/job/summary$rf_suffix
    : >>"$rf_output"
    : >>"$rf_summary"
}

rf_mark_end() {
    local code=$? size file
    for file in "$rf_output" "$rf_summary"; do # this marker spares the daemon a look at files that are empty
        ! { [ -f "$file" ] && read -r -N 1 _ <"$file"; } || rf_put out/wrote || return
    done
    [ -z "$(ls -A "$rf_shared" 2>&1)" ] || rf_put out/shared || return
    [ "$rf_how" = stopped ] || [ -z "$rf_lists_files" ] || rf_list_files
    [ -z "$rf_is_cut" ] || rf_insist printf '\nrunferry: the workspace was full, so a part of this log is missing\n'
    size=$(wc -c <"$rf_dir/out/$rf_log")
    rf_put "out/$rf_how.$rf_part.$rf_run.$code.$((size))"
    [ "$rf_array" ] || echo "${rf_dir##*/}" 2>/dev/null >"${rf_dir%/attempts/*}/last-ended"
}

# By this list a re-run or a retry tells whether the folder is still whole, and resets it.
rf_list_files() {
    local list=$rf_dir/job/files
    find "$rf_work" -print0 >"$list.$rf_part" && mv -f "$list.$rf_part" "$list"
} 2>/dev/null

# Makes an empty file in the attempt's folder.
rf_put() { rf_insist rf_create "$rf_dir/$1"; }
rf_create() { : >"$1"; }
rf_insist() { # COMMAND..., which is repeated while the workspace is full
    until "$@" 2>/dev/null; do
        [ -d "$rf_dir/out" ] && ((rf_marker_patience-- > 0)) && command -p sleep 1 || return
    done
}

# The job ends as the cluster's fault. The name is one of FAULTS in endings.py, and the code is its FAULT_CODE.
rf_blame_cluster() {
    rf_put "out/fault.$rf_part.$rf_run.$1"
    rf_code=75
}

# For a job that may be queued on other targets too. Only one link can be made: the daemon's or this one.
rf_await_go_ahead() { # SECONDS
    local deadline=$((SECONDS + $1))
    until ls "$rf_dir" >/dev/null; [ -L "$rf_dir/go-ahead" ]; do # the listing makes NFS look again
        if ((SECONDS < deadline)); then command -p sleep 0.2; else ln -s late "$rf_dir/go-ahead" 2>/dev/null || break; fi
    done
    [ "$(readlink "$rf_dir/go-ahead")" = go ] && return
    echo "runferry: no go-ahead came from the daemon, so nothing was run" >&2
    exit 1
}

# Every file of the copy gets the same time, which is now. job/checkout keeps it, and the job starts only
# when the file system's clock has passed it. So that exact time tells the copy from what the job writes.
rf_check_out() {
    local stamp=$rf_dir/job/checkout$rf_suffix ready=$rf_dir/job/ready$rf_suffix tries=0
    if [ "$rf_continues_in" ] && [ ! -d "$rf_work" ]; then
        echo "runferry: the workspace in which the job continues is gone: $rf_work" >&2
        return 1
    fi
    if [ "$rf_restores" ] && ! rf_restore; then
        echo "runferry: what the last attempt added to the workspace could not be removed: $rf_work" >&2
        return 1
    fi
    (set -C; : >"$stamp") 2>/dev/null # the tasks of an array share the first one's
    touch -r "$stamp" "$stamp" || return # rounds it, where `touch` is less exact than the file system
    [ -d "$rf_work" ] || rf_unpack "$stamp" || return
    while echo >"$ready" && [ ! "$ready" -nt "$stamp" ] && ((tries++ < 100)); do command -p sleep 0.02; done
}

# Resets the folder for a re-run or a retry, since `make` would take what a failed attempt added for a result.
# One job does it while the others wait, so that none deletes another's new files.
rf_restore() {
    local lock=$rf_restores/job/restore.$rf_restores_for deadline=$((SECONDS + 300))
    until mkdir "$lock" 2>/dev/null; do
        ls "$lock" >/dev/null 2>&1 # the listing makes NFS look again
        [ ! -e "$lock/done" ] || return 0
        ((SECONDS < deadline)) && command -p sleep 0.2 || return
    done
    rf_delete_unlisted "$rf_restores/job/files" && : >"$lock/done" && return
    rmdir "$lock"
    return 1
}

# Follows no link. The list is given twice, so only a path that it lacks is unique.
rf_delete_unlisted() (
    export LC_ALL=C
    IFS= read -r -d '' first <"$1" && [ "$first" = "$rf_work" ] || exit
    delete='find "$@" -type d ! -perm -700 -exec chmod u+rwx {} \; 2>/dev/null; rm -rf -- "$@"'
    { find "$rf_work" -print0 2>/dev/null || :; } | sort -z - "$1" "$1" | uniq -zu | xargs -0r sh -c "$delete" sh
    [ "${PIPESTATUS[*]}" = "0 0 0 0" ]
)

# Makes the work folder, which appears only when it is complete. Nothing in it counts as the job's own.
rf_unpack() {
    local copy=$rf_work.$rf_part.partial archive archives=("$rf_source")
    [ "$rf_source$rf_downloads" ] || { mkdir -p "$rf_work"; return; }
    mkdir -p "$copy" || return
    if [ "$rf_source" ]; then
        [ ! -d "$rf_source" ] || archives=("$rf_source"/*.tar) # as sources.sh makes it
        for archive in "${archives[@]}"; do
            tar -xmf "$archive" -C "$copy" --strip-components=1 --no-same-owner || return
        done
        [ ! -d "$rf_source/source" ] || cp -RP "$rf_source/source/." "$copy" || return
        find "$copy" ! -type d -exec touch -h -r "$1" {} + || return
        # git must learn the new times. It runs before the downloads, whose .git/config could make it run anything.
        [ ! -d "$copy/.git" ] || git -C "$copy" update-index -q --refresh >/dev/null 2>&1
    fi
    for archive in "${rf_downloads[@]}"; do
        rf_unpack_download "$archive" "$copy" || return
    done
    # Only what git and the downloads wrote: touching the others would undo the refresh.
    find "$copy" ! -type d -newer "$1" -exec touch -h -r "$1" {} + || return
    [ "$rf_array" ] || { mv "$copy" "$rf_work"; return; }
    mv -T "$copy" "$rf_work" 2>/dev/null || rm -rf "$copy" # another task was first
}

# A download is a tar from the daemon, or a folder from handover.sh. A link in its way is replaced, not followed.
rf_unpack_download() ( # ARCHIVE DESTINATION
    [ -d "$1" ] || exec tar -xpmf "$1" -C "$2" --strip-components=1 --no-same-owner
    cd "$1/artifacts" || exit
    find . -type d -print0 | while IFS= read -r -d '' folder; do
        [ ! -L "$2/$folder" ] && [ ! -f "$2/$folder" ] || rm -f "$2/$folder" || exit
    done || exit
    umask 0 && cp -RP --remove-destination . "$2"
)

# Undoes what login files and `setup` may have done to the shell itself.
rf_plain_shell() {
    set +Cefux +o pipefail
    unset IFS
}

# The job's script must get each signal once, whether it was sent to the outer shell alone or to the whole
# process group. So the outer shell reports each one to the inner shell, as a real-time signal, and the
# inner shell passes it on only if it did not get the signal itself. Both take the signal and its index.
# shellcheck disable=SC2064 # the traps are made for one signal
rf_relay_signal() {
    trap "rf_note_signal $1; rf_report_signal $2" "$1"
}
rf_report_signal() { # after a pause, because a scheduler may signal the processes one by one
    (rf_ignore_signals; command -p sleep 0.2; kill -s "RTMIN+$1" "$rf_child" 2>/dev/null) &
}
# shellcheck disable=SC2064
rf_receive_signal() {
    trap "rf_note_signal $1; rf_received[$2]=1" "$1"
    trap "rf_note_signal $1; [ \"\${rf_received[$2]}\" ] || kill -$1 $rf_child 2>/dev/null; rf_received[$2]=" "RTMIN+$2"
}
# shellcheck disable=SC2086 # it is a list
rf_ignore_signals() { trap '' TERM $rf_signals; }
rf_note_signal() {
    rf_woken=1
    [[ $1 != TERM && $1 != 15 ]] || { rf_how=stopped; rf_show_stacks; }
}

# Waits for the command that was last put in the background. The argument names the function that sets the traps.
rf_follow() {
    local signal index=0
    rf_child=$!
    trap 'rf_note_signal TERM' TERM
    for signal in $rf_signals; do "$1" "$signal" $((++index)); done
    rf_beside
    rf_wait "$rf_child"
}

# Sets rf_code to a process's exit code. A signal makes `wait` return early.
rf_wait() {
    while :; do
        rf_woken=
        wait "$1"
        rf_code=$?
        [ "$rf_woken" ] || return 0
        ! rf_is_lost "$1" || return 0 # rf_code is then the signal's
    done
}

# bash can lose the end of a child that comes together with a signal. Another `wait` would last until all others end.
rf_is_lost() { ! kill -0 "$1" 2>/dev/null && [[ $'\n'$(jobs -rp)$'\n' == *$'\n'$1$'\n'* ]]; }

# Starts the job's own script, in its container if it has one.
rf_start_tasks() {
    # An image's entrypoint runs before task.sh has set the job's variables.
    [ -z "$rf_has_entrypoint" ] || . "$rf_dir/job/private/entrypoint"
    rf_launch "${rf_container[@]}" "$rf_task_shell" "$rf_dir/job/task.sh"
}

# The inner shell's last act: runs the job's command. It writes to a pipe, as `>/dev/stderr` would empty a file.
rf_supervise() {
    local code helper action relay tries=0
    exec 9> >(rf_copy_to_log)
    relay=$!
    while :; do
        (trap - INT QUIT; exec >&9 2>&1 9>&-; "$@") &
        rf_follow rf_receive_signal 9>&-
        rf_should_relaunch 9>&- || break
    done
    exec 9>&-
    code=$rf_code
    for helper in $rf_helpers; do rf_wait "$helper"; done
    rf_code=$code
    # Not for long: what the job left running may hold the pipe open.
    while kill -0 "$relay" 2>/dev/null && ((tries++ < 40)); do command -p sleep 0.05; done
    for action in $rf_after; do "$action"; done
    [ "$rf_code" != 0 ] || command -p rm -f "$rf_unpassed"
    exit "$rf_code"
}

# What a full disk does not take is dropped, and the outer shell is told. The job would otherwise die of SIGPIPE.
rf_copy_to_log() {
    rf_ignore_signals
    PATH=/usr/bin:/bin:$PATH
    while cat 2>/dev/null; (($? == 1)); do
        kill -s RTMIN $$
        sleep 0.1
    done
}

# The outer shell's last act. Login files and `setup` ran in the inner one, so its 0 alone proves nothing.
rf_conclude() {
    rf_follow rf_relay_signal
    rf_review
    [ "$rf_code" = 0 ] || exit "$rf_code"
    if [ "$rf_how" = stopped ] && [ -z "$rf_term_is_notice" ]; then
        echo "runferry: the job was told to stop (SIGTERM, or its own kill 0), so its exit code of 0 does not count" >&2
        exit 143
    fi
    [ -e "$rf_unpassed" ] || exit 0
    echo 'runferry: the job did not pass; `setup` or a login file hid that with exit, exec or a trap' >&2
    exit 1
}
