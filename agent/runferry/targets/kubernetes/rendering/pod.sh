# shellcheck shell=sh
# runferry's part of a `run` job's pod, in POSIX sh. The first argument names one of the functions.
workspace=/runferry/workspace state=/runferry/state
most_followed=1024 most_listed_bytes=60000000
listing='%f %s %Y %n' # mode, size, time of the last write, name

# ---- The job's container ----

run_tasks() { # COUNT SECONDS
    shell="sh -e"
    if command -v bash >/dev/null 2>&1; then
        shell="bash -eo pipefail"
        export rf_bash_env="${BASH_ENV-}" BASH_ENV=/runferry/scripts/on_error.sh
    fi
    export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"
    trust_checkout
    : >>$state/output
    : >>$state/summary
    mkdir -p $state/tmp
    export RUNNER_TEMP="${RUNNER_TEMP:-$state/tmp}"
    export GITHUB_OUTPUT="${GITHUB_OUTPUT:-$state/output}" GITHUB_STEP_SUMMARY="${GITHUB_STEP_SUMMARY:-$state/summary}"
    trap stop_tasks TERM
    [ ! -p $state/alive ] || exec 8>$state/alive # tells the health check when this container has ended
    (sleep "$2" && kill -TERM $$) >/dev/null 2>&1 & # the time limit holds without the daemon too
    start_watchdog "$2"
    pids="" task=0
    while [ $task -lt "$1" ]; do
        (
            rf_stopped='' rf_rank=$((RUNFERRY_NODE_RANK * $1 + task))
            trap rf_stopped=1 TERM
            offer_stacks
            RUNFERRY_LOCAL_RANK=$task RUNFERRY_RANK=$rf_rank $shell /runferry/scripts/run && exit
            code=$?
            [ "$rf_stopped" ] || [ $((${RUNFERRY_NODES:-1} * $1)) = 1 ] || echo "runferry: rank $rf_rank exited with code $code" >&2
            echo $code >>$state/failed # the first line counts
            kill -TERM $$
        ) &
        pids="$pids $!" task=$((task + 1))
    done
    for pid in $pids; do wait "$pid" || stop_tasks; done
    finish 0
}

trust_checkout() { # git refuses a repository or submodule that is another user's, and the volume is root's
    [ -d $workspace/.git ] || return 0
    printf '[include]\npath = "%s"\n[safe]\ndirectory = *\n' "${GIT_CONFIG_SYSTEM:-/etc/gitconfig}" \
        >$state/gitconfig && export GIT_CONFIG_SYSTEM=$state/gitconfig
}

stop_tasks() { # one has failed, the time is up, or the pod is being deleted
    trap '' TERM
    code=143
    [ ! -s $state/failed ] || read -r code <$state/failed
    show_stacks
    kill -TERM 0
    waited=0
    for pid in $pids; do
        while [ $waited -lt 10 ] && kill -0 "$pid" 2>/dev/null; do
            sleep 1
            waited=$((waited + 1))
        done
    done
    finish "$code"
}

finish() {
    trap '' TERM
    if [ -e /runferry/scripts/unread ] && { [ -s $state/output ] || [ -s $state/summary ]; }; then
        echo '[runferry] $GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY were not read. Name one in `run`; a comment will do.'
    fi
    : >$state/ended
    # Some runtimes drop the last output of a container that exits at once, or miss that a child ran out of memory.
    # The container cannot see when its runtime has caught up, so the pause never ends early.
    sleep 1
    exit "$1"
}

# ---- The helper containers ----

await_go_ahead() { # SECONDS
    trap 'exit 143' TERM
    deadline=$(($(date +%s) + $1))
    until [ -e $state/go ]; do
        [ "$(date +%s)" -lt $deadline ] || { echo "No go-ahead came from the daemon, so nothing was run" && exit 1; }
        sleep 0.1 2>/dev/null || sleep 1
    done
}

await_source() { # [tracked]
    trap 'exit 143' TERM
    until [ -e $state/fed ]; do sleep 0.1 2>/dev/null || sleep 1; done
    # Some versions of `stat` know only whole seconds. The job starts in a later one than the checkout's, so
    # that each file that it writes gets a new time.
    while [ $# = 1 ] && touch $state/now && [ "$(stat -c %Y $state/now)" = "$(stat -c %Y $state/fed)" ]; do
        sleep 0.1 2>/dev/null || sleep 1
    done
}

keep_files() { # [RULES ROOT...] of the files to follow
    cd $workspace || exit
    patience=1800 # for a daemon that is away; the pod holds its GPUs meanwhile
    trap 'patience=60; : >$state/deleted' TERM
    until [ -e $state/released ] || [ $patience -le 0 ]; do
        [ $# = 0 ] || follow lines "$@"
        pause_for_release
        if [ -e $state/ended ] || [ -e $state/deleted ]; then
            [ -e $state/fetching ] && [ -e $state/deleted ] || patience=$((patience - 1))
        fi
    done
    [ $# = 0 ] || { follow all "$@" && sleep 1; }
}

pause_for_release() { # a second, but once the job has ended its verdict waits for this container
    [ -e $state/ended ] || { sleep 1; return; }
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        [ -e $state/released ] || sleep 0.1 2>/dev/null || { sleep 1; return; }
    done
}

follow() { # lines|all RULES ROOT...: print what is new, with the file's name before each line
    part=$1 rules=$2
    shift 2
    find "$@" -type f 2>/dev/null | matching "$rules" | tr '\n' '\0' | xargs -0 stat -c "$listing" 2>/dev/null |
        written | head -n $((most_followed + 1)) >$state/followed
    if [ "$(wc -l <$state/followed)" -gt $most_followed ] && [ ! -e $state/noted ]; then
        echo "runferry-note: logs matches more than $most_followed files. The others are not followed."
        : >$state/noted
    fi
    head -n $most_followed $state/followed | while IFS= read -r line; do
        file=./${line#* ./} size=${line#* }
        size=${size%% *} seen=$state/seen/$file offset=0
        [ ! -e "$seen" ] || read -r offset <"$seen"
        [ "$size" -ge "$offset" ] || offset=0
        [ "$size" -gt "$offset" ] || continue
        tail -c +$((offset + 1)) "$file" >$state/new
        if [ "$part" = lines ]; then head -n $(($(wc -l <$state/new))) $state/new; else cat $state/new; fi >$state/whole
        name=${file#./} awk '{ print "[" ENVIRON["name"] "] " $0 }' $state/whole
        mkdir -p "${seen%/*}" && echo $((offset + $(wc -c <$state/whole))) >"$seen"
    done
    return 0
}

written() { # pass on the listed links, and the files whose size and time no file had when the job started
    # In a workspace from another job, `cmake --install` gives a new file an old one's time, so the name counts too.
    awk -v before=$state/before -v by_name="$([ ! -e $state/continued ] || echo 1)" '
        function key(line, word) { split(line, word, " "); return by_name ? substr(line, index(line, " ")) : word[2] " " word[3] }
        BEGIN { while ((getline line <before) > 0) unwritten[key(line)] }
        /^link/ && key($0) in unwritten { sub(/^link/, "checkout-link") }
        /^a|^checkout-link/ || !(key($0) in unwritten)'
}

# ---- Run by the daemon, in the helper containers. Standard input never ends, so it comes with its length. ----

unpack() { # BYTES. Every archive but a job's last comes this way
    cd $workspace || exit
    [ -e $state/fed ] || [ "$1" = 0 ] || head -c "$1" | tar "${tar_options:--xzompf}" - --strip-components 1
}

take_repository() { # BYTES. Prints the time unless git has written the files. It cannot write those of LFS
    unpack "$1" || exit
    [ ! -e $state/fed ] || return 0
    export HOME=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_ATTR_NOSYSTEM=1 GIT_DIR=.git
    ! grep -q '^.filter "lfs"' .git/config && find . -name .git -prune | while IFS= read -r top; do
        (cd "${top%/*}" && git checkout-index --all --force --index) >/dev/null 2>&1 || exit
    done || date +%s
}

take_indexes() { # BYTES TIME. The indexes say that every file has that time
    unpack "$1" || exit
    [ -e $state/fed ] || TZ=UTC0 find . ! -type d -exec touch -h -t "$2" {} +
}

take_source() { # BYTES [shared]
    cd $workspace || exit
    # A call whose connection broke may still be running. It must not start the job while this one unpacks.
    echo $$ >$state/feeder
    [ ! -e $state/fed ] || return 0
    unpack "$1" || exit
    [ $# = 1 ] || find . -mindepth 1 ! -type l -exec chmod a+rwX {} + # the job's image may have another user
    list_files . >$state/before # nothing that is here now counts as written, however it came
    read -r feeder <$state/feeder
    [ "$feeder" = $$ ] || exit 137 # as if killed, which a daemon that still listens tries again
    : >$state/fed
}

take_workspace() { # BYTES [shared]. Its files keep their times, by which make and ninja tell what is built
    tar_options=-xopf
    : >$state/continued
    take_source "$@"
}

pack_workspace() { cd $workspace && tar -cf - .; }

list_files() { # ROOT...
    cd $workspace || exit
    find "$@" ! -type d ! -type l -exec stat -c "$listing" {} + 2>/dev/null
    find "$@" -type l 2>/dev/null | while IFS= read -r link; do # one that stays in the workspace is followed
        real=$(readlink -f "$link")
        case $real in $workspace/*) ;; *) stat -c "$listing" "$link"; continue ;; esac
        printf '%s %s//%s\n' "$(stat -c 'link %s %Y' "$link")" "$link" "${real#"$workspace"/}"
        if [ -d "$link" ]; then
            find "$link/" ! -type d -exec stat -c "$listing" {} + 2>/dev/null
        else
            stat -L -c "$listing" "$link" 2>/dev/null
        fi
    done
    return 0
}

await_end() { # [SECONDS [BYTES]]: prints that much of $GITHUB_OUTPUT, a NUL, and that much of the summary
    : >$state/fetching
    waited=0
    until [ -e $state/ended ] || [ $waited -ge "${1:-0}" ]; do
        sleep 1
        waited=$((waited + 1))
    done
    [ ! -f $state/output ] || head -c "${2:-0}" $state/output | tr '\0' '\377' # neither byte is allowed there
    printf '\0'
    [ ! -f $state/summary ] || head -c "${2:-0}" $state/summary
}

list_written() { # ROOT...
    list_files "$@" | written | awk -v room=$most_listed_bytes '(room -= length($0) + 1) < 0 { print "cut"; exit } 1'
}

pack_files() { # BYTES of names, each ending in NUL
    cd $workspace || exit
    head -c "$1" >$state/names
    xargs -0 tar -chf - <$state/names || [ $? = 123 ] # the daemon misses a file that cannot be read
}

go_ahead() { : >$state/go; }

release() { : >$state/released; }

"$@"
