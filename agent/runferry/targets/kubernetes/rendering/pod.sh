# shellcheck shell=sh
# runferry's part of a `run` job's pod, in POSIX sh. The first argument names one of the functions.
# The job's variables are in the environment, so whatever is set before a task starts has a name with rf_.
rf_workspace=/runferry/workspace rf_state=/runferry/state
rf_most_followed=1024 rf_most_listed_bytes=60000000
rf_listing='%f %s %Y %n' # mode, size, time of the last write, name

# ---- The job's container ----

run_tasks() { # COUNT SECONDS
    rf_shell="sh -e"
    if command -v bash >/dev/null 2>&1; then
        rf_shell="bash -eo pipefail"
        export rf_bash_env="${BASH_ENV-}" BASH_ENV=/runferry/scripts/on_error.sh
    fi
    # dash ignores these signals in the background, and cannot undo that. Busybox's env lacks the option.
    ! env --default-signal true 2>/dev/null || rf_shell="env --default-signal=INT,QUIT $rf_shell"
    export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"
    trust_checkout
    : >>$rf_state/output
    : >>$rf_state/summary
    mkdir -p $rf_state/tmp
    export RUNNER_TEMP="${RUNNER_TEMP:-$rf_state/tmp}"
    export GITHUB_OUTPUT="${GITHUB_OUTPUT:-$rf_state/output}"
    export GITHUB_STEP_SUMMARY="${GITHUB_STEP_SUMMARY:-$rf_state/summary}"
    trap stop_tasks TERM
    [ ! -p $rf_state/alive ] || exec 8>$rf_state/alive # tells the health check when this container has ended
    (sleep "$2" && kill -TERM $$) >/dev/null 2>&1 & # the time limit holds without the daemon too
    start_watchdog "$2"
    rf_task_pids="" rf_task=0
    while [ $rf_task -lt "$1" ]; do
        (
            rf_stopped='' rf_rank=$((RUNFERRY_NODE_RANK * $1 + rf_task))
            trap rf_stopped=1 TERM
            offer_stacks
            RUNFERRY_LOCAL_RANK=$rf_task RUNFERRY_RANK=$rf_rank $rf_shell /runferry/scripts/run && exit
            code=$?
            [ "$rf_stopped" ] || [ $((${RUNFERRY_NODES:-1} * $1)) = 1 ] || echo "runferry: rank $rf_rank exited with code $code" >&2
            echo $code >>$rf_state/failed # the first line counts
            kill -TERM $$
        ) &
        rf_task_pids="$rf_task_pids $!" rf_task=$((rf_task + 1))
    done
    for pid in $rf_task_pids; do wait "$pid" || stop_tasks; done
    finish 0
}

trust_checkout() { # git refuses a repository or submodule that is another user's, and the volume is root's
    [ -d $rf_workspace/.git ] || return 0
    printf '[include]\npath = "%s"\n[safe]\ndirectory = *\n' "${GIT_CONFIG_SYSTEM:-/etc/gitconfig}" \
        >$rf_state/gitconfig && export GIT_CONFIG_SYSTEM=$rf_state/gitconfig
}

stop_tasks() { # one has failed, the time is up, or the pod is being deleted
    trap '' TERM
    code=143
    [ ! -s $rf_state/failed ] || read -r code <$rf_state/failed
    show_stacks
    kill -TERM 0
    waited=0
    for pid in $rf_task_pids; do
        while [ $waited -lt 10 ] && kill -0 "$pid" 2>/dev/null; do
            sleep 1
            waited=$((waited + 1))
        done
    done
    finish "$code"
}

finish() {
    trap '' TERM
    if [ -e /runferry/scripts/unread ] && { [ -s $rf_state/output ] || [ -s $rf_state/summary ]; }; then
        echo '[runferry] $GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY were not read. Name one in `run`; a comment will do.'
    fi
    : >$rf_state/ended
    # Some runtimes drop the last output of a container that exits at once, or miss that a child ran out of memory.
    # The container cannot see when its runtime has caught up, so the pause never ends early.
    sleep 1
    exit "$1"
}

# ---- The helper containers ----

await_go_ahead() { # SECONDS
    trap 'exit 143' TERM
    deadline=$(($(date +%s) + $1))
    until [ -e $rf_state/go ]; do
        [ "$(date +%s)" -lt $deadline ] || { echo "No go-ahead came from the daemon, so nothing was run" && exit 1; }
        sleep 0.1 2>/dev/null || sleep 1
    done
}

await_source() { # [tracked]
    trap 'exit 143' TERM
    until [ -e $rf_state/fed ]; do sleep 0.1 2>/dev/null || sleep 1; done
    # Some versions of `stat` know only whole seconds. The job starts in a later one than the checkout's, so
    # that each file that it writes gets a new time.
    while [ $# = 1 ] && touch $rf_state/now && [ "$(stat -c %Y $rf_state/now)" = "$(stat -c %Y $rf_state/fed)" ]; do
        sleep 0.1 2>/dev/null || sleep 1
    done
}

keep_files() { # [RULES ROOT...] of the files to follow
    cd $rf_workspace || exit
    patience=1800 # for a daemon that is away; the pod holds its GPUs meanwhile
    trap 'patience=60; : >$rf_state/deleted' TERM
    until [ -e $rf_state/released ] || [ $patience -le 0 ]; do
        [ $# = 0 ] || follow lines "$@"
        pause_for_release
        if [ -e $rf_state/ended ] || [ -e $rf_state/deleted ]; then
            [ -e $rf_state/fetching ] && [ -e $rf_state/deleted ] || patience=$((patience - 1))
        fi
    done
    [ $# = 0 ] || { follow all "$@" && sleep 1; }
}

pause_for_release() { # a second, but once the job has ended its verdict waits for this container
    [ -e $rf_state/ended ] || { sleep 1; return; }
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        [ -e $rf_state/released ] || sleep 0.1 2>/dev/null || { sleep 1; return; }
    done
}

follow() { # lines|all RULES ROOT...: print what is new, with the file's name before each line
    part=$1 rules=$2
    shift 2
    find "$@" -type f 2>/dev/null | matching "$rules" | tr '\n' '\0' | xargs -0 stat -c "$rf_listing" 2>/dev/null |
        written | head -n $((rf_most_followed + 1)) >$rf_state/followed
    if [ "$(wc -l <$rf_state/followed)" -gt $rf_most_followed ] && [ ! -e $rf_state/noted ]; then
        echo "runferry-note: logs matches more than $rf_most_followed files. The others are not followed."
        : >$rf_state/noted
    fi
    head -n $rf_most_followed $rf_state/followed | while IFS= read -r line; do
        file=./${line#* ./} size=${line#* }
        size=${size%% *} seen=$rf_state/seen/$file offset=0
        [ ! -e "$seen" ] || read -r offset <"$seen"
        [ "$size" -ge "$offset" ] || offset=0
        [ "$size" -gt "$offset" ] || continue
        tail -c +$((offset + 1)) "$file" >$rf_state/new
        if [ "$part" = lines ]; then
            head -n $(($(wc -l <$rf_state/new))) $rf_state/new
        else
            cat $rf_state/new
        fi >$rf_state/whole
        name=${file#./} awk '{ print "[" ENVIRON["name"] "] " $0 }' $rf_state/whole
        mkdir -p "${seen%/*}" && echo $((offset + $(wc -c <$rf_state/whole))) >"$seen"
    done
    return 0
}

written() { # pass on the listed links, and the files whose size and time no file had when the job started
    # In a workspace from another job, `cmake --install` gives a new file an old one's time, so the name counts too.
    awk -v before=$rf_state/before -v by_name="$([ ! -e $rf_state/continued ] || echo 1)" '
        function key(line, word) { split(line, word, " "); return by_name ? substr(line, index(line, " ")) : word[2] " " word[3] }
        BEGIN { while ((getline line <before) > 0) unwritten[key(line)] }
        /^link/ && key($0) in unwritten { sub(/^link/, "checkout-link") }
        /^a|^checkout-link/ || !(key($0) in unwritten)'
}

# ---- Run by the daemon, in the helper containers. Standard input never ends, so it comes with its length. ----

unpack() { # BYTES. Every archive but a job's last comes this way
    cd $rf_workspace || exit
    [ -e $rf_state/fed ] || [ "$1" = 0 ] || head -c "$1" | tar "${tar_options:--xzompf}" - --strip-components 1
}

take_repository() { # BYTES. Prints the time unless git has written the files. It cannot write those of LFS
    unpack "$1" || exit
    [ ! -e $rf_state/fed ] || return 0
    export HOME=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_ATTR_NOSYSTEM=1 GIT_DIR=.git
    ! grep -q '^.filter "lfs"' .git/config && find . -name .git -prune | while IFS= read -r top; do
        (cd "${top%/*}" && git checkout-index --all --force --index) >/dev/null 2>&1 || exit
    done || date +%s
}

take_indexes() { # BYTES TIME. The indexes say that every file has that time
    unpack "$1" || exit
    [ -e $rf_state/fed ] || TZ=UTC0 find . ! -type d -exec touch -h -t "$2" {} +
}

take_source() { # BYTES [shared]
    cd $rf_workspace || exit
    # A call whose connection broke may still be running. It must not start the job while this one unpacks.
    echo $$ >$rf_state/feeder
    [ ! -e $rf_state/fed ] || return 0
    unpack "$1" || exit
    [ $# = 1 ] || find . -mindepth 1 ! -type l -exec chmod a+rwX {} + # the job's image may have another user
    list_files . >$rf_state/before # nothing that is here now counts as written, however it came
    read -r feeder <$rf_state/feeder
    [ "$feeder" = $$ ] || exit 137 # as if killed, which a daemon that still listens tries again
    : >$rf_state/fed
}

take_workspace() { # BYTES [shared]. Its files keep their times, by which make and ninja tell what is built
    tar_options=-xopf
    : >$rf_state/continued
    take_source "$@"
}

pack_workspace() { cd $rf_workspace && tar -cf - .; }

list_files() { # ROOT...
    cd $rf_workspace || exit
    find "$@" ! -type d ! -type l -exec stat -c "$rf_listing" {} + 2>/dev/null
    find "$@" -type l 2>/dev/null | while IFS= read -r link; do # one that stays in the workspace is followed
        real=$(readlink -f "$link")
        case $real in $rf_workspace/*) ;; *) stat -c "$rf_listing" "$link"; continue ;; esac
        printf '%s %s//%s\n' "$(stat -c 'link %s %Y' "$link")" "$link" "${real#"$rf_workspace"/}"
        if [ -d "$link" ]; then
            find "$link/" ! -type d -exec stat -c "$rf_listing" {} + 2>/dev/null
        else
            stat -L -c "$rf_listing" "$link" 2>/dev/null
        fi
    done
    return 0
}

await_end() { # [SECONDS [BYTES]]: prints that much of $GITHUB_OUTPUT, a NUL, and that much of the summary
    : >$rf_state/fetching
    waited=0
    until [ -e $rf_state/ended ] || [ $waited -ge "${1:-0}" ]; do
        sleep 1
        waited=$((waited + 1))
    done
    [ ! -f $rf_state/output ] || head -c "${2:-0}" $rf_state/output | tr '\0' '\377' # neither byte is allowed there
    printf '\0'
    [ ! -f $rf_state/summary ] || head -c "${2:-0}" $rf_state/summary
}

list_written() { # ROOT...
    list_files "$@" | written | awk -v room=$rf_most_listed_bytes '(room -= length($0) + 1) < 0 { print "cut"; exit } 1'
}

pack_files() { # BYTES of names, each ending in NUL
    cd $rf_workspace || exit
    head -c "$1" >$rf_state/names
    xargs -0 tar -chf - <$rf_state/names || [ $? = 123 ] # the daemon misses a file that cannot be read
}

go_ahead() { : >$rf_state/go; }

release() { : >$rf_state/released; }

"$@"
