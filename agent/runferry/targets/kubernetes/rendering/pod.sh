# runferry's part of a `run` job's pod, in POSIX sh. The first argument names one of the functions.
workspace=/runferry/workspace state=/runferry/state

# ---- The job's container ----

run_tasks() { # COUNT
    if command -v bash >/dev/null 2>&1; then shell="bash -eo pipefail"; else shell="sh -e"; fi
    trap stop_tasks TERM
    pids="" task=0
    while [ $task -lt "$1" ]; do
        (
            trap : TERM
            RUNFERRY_LOCAL_RANK=$task RUNFERRY_RANK=$((RUNFERRY_NODE_RANK * $1 + task)) $shell /runferry/scripts/run && exit
            code=$?
            echo $code >>$state/failed # the first line counts
            kill -TERM $$
        ) &
        pids="$pids $!" task=$((task + 1))
    done
    for pid in $pids; do wait "$pid" || stop_tasks; done
    finish 0
}

stop_tasks() { # one has failed, or the pod is being deleted
    trap '' TERM
    code=143
    [ ! -s $state/failed ] || read -r code <$state/failed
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
    : >$state/ended
    sleep 1 # some runtimes drop the last output of a container that exits at once
    exit "$1"
}

# ---- The helper containers ----

await_source() {
    trap 'exit 143' TERM
    until [ -e $state/fed ]; do sleep 0.1 2>/dev/null || sleep 1; done
}

keep_files() { # [EXPRESSION ROOT...] of the files to follow
    cd $workspace || exit
    patience=1800 # for a daemon that is away; the pod holds its GPUs meanwhile
    trap 'patience=60; : >$state/deleted' TERM
    until [ -e $state/released ] || [ $patience -le 0 ]; do
        [ $# = 0 ] || follow lines "$@"
        sleep 1
        if [ -e $state/ended ] || [ -e $state/deleted ]; then
            [ -e $state/fetching ] && [ -e $state/deleted ] || patience=$((patience - 1))
        fi
    done
    [ $# = 0 ] || { follow all "$@" && sleep 1; }
}

follow() { # lines|all EXPRESSION ROOT...: print what is new, with the file's name before each line
    part=$1 expression=$2
    shift 2
    find "$@" -type f 2>/dev/null | grep -E "$expression" | while IFS= read -r file; do
        seen=$state/seen/$file offset=0
        if [ -e "$seen" ]; then
            read -r offset <"$seen"
        elif grep -qxF "$(stat -c '%f %s %Y %n' "$file")" $state/before 2>/dev/null; then
            continue # it came with the source
        fi
        size=$(stat -c %s "$file") || continue
        [ "$size" -ge "$offset" ] || offset=0
        [ "$size" -gt "$offset" ] || continue
        tail -c +$((offset + 1)) "$file" >$state/new
        if [ "$part" = lines ]; then head -n $(($(wc -l <$state/new))) $state/new; else cat $state/new; fi >$state/whole
        name=${file#./} awk '{ print "[" ENVIRON["name"] "] " $0 }' $state/whole
        mkdir -p "${seen%/*}" && echo $((offset + $(wc -c <$state/whole))) >"$seen"
    done
    return 0
}

# ---- Run by the daemon, in the helper containers. Standard input never ends, so it comes with its length. ----

take_source() { # BYTES [shared]
    cd $workspace || exit
    # A call whose connection broke may still be running. It must not start the job while this one unpacks.
    echo $$ >$state/feeder
    [ ! -e $state/fed ] || return 0
    head -c "$1" | tar -xzof - --strip-components 1 || exit
    [ $# = 1 ] || find . -mindepth 1 ! -type l -exec chmod a+rwX {} + # the job's image may have another user
    list_files . >$state/before
    read -r feeder <$state/feeder
    [ "$feeder" = $$ ] || exit 137 # as if killed, which a daemon that still listens tries again
    : >$state/fed
}

list_files() { # ROOT...
    cd $workspace || exit
    find "$@" ! -type d -exec stat -c '%f %s %Y %n' {} + 2>/dev/null
    find "$@" -type l 2>/dev/null | while IFS= read -r link; do # a link to a file in the workspace counts as one
        case $(readlink -f "$link") in $workspace/*) [ ! -f "$link" ] || stat -L -c '%f %s %Y %n' "$link" ;; esac
    done
    return 0
}

await_end() { # [SECONDS]
    : >$state/fetching
    waited=0
    until [ -e $state/ended ] || [ $waited -ge "${1:-0}" ]; do
        sleep 1
        waited=$((waited + 1))
    done
}

list_written() { # ROOT...: what is there now, less what is listed again after the empty line
    list_files "$@"
    echo
    [ ! -e $state/before ] || cat $state/before
}

pack_files() { # BYTES of names, each ending in NUL
    cd $workspace || exit
    head -c "$1" >$state/names
    xargs -0 tar -chf - <$state/names || [ $? = 123 ] # the daemon misses a file that cannot be read
}

release() { : >$state/released; }

"$@"
