#!/bin/bash
# A batch scheduler for the tests. It has one node, runs every job at once, and keeps no history.
#   tinyq.sh SPOOL submit NAME SECONDS LOG SCRIPT    prints the job's id
#   tinyq.sh SPOOL list                              prints "ID NAME STARTED" for each live job
#   tinyq.sh SPOOL kill NAME...
spool=$1 action=$2
shift 2
mkdir -p "$spool" && cd "$spool" || exit
shopt -s nullglob

case $action in
    submit)
        echo "$$.tinyq $1 $(date +%s)" >"$1.new" && mv "$1.new" "$1.job" || exit
        TINYQ_JOB=$$.tinyq setsid -f bash "$0" "$spool" run "$@" </dev/null >>"$3" 2>&1
        echo "$$.tinyq"
        ;;
    run)
        set -m # the job gets a process group of its own
        bash "$4" &
        set +m
        job=$!
        while kill -0 $job 2>/dev/null && [ ! -e "$1.kill" ] && ((SECONDS <= $2)); do sleep 0.05; done
        kill -TERM -- -$job 2>/dev/null
        for _ in {1..100}; do kill -0 $job 2>/dev/null && sleep 0.05; done
        kill -KILL -- -$job 2>/dev/null
        rm -f "$1.job" "$1.kill"
        ;;
    list) cat /dev/null ./*.job 2>/dev/null || : ;;
    kill) for name; do [ ! -e "$name.job" ] || : >"$name.kill"; done ;;
esac
