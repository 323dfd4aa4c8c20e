# shellcheck shell=sh
# An interactive shell in place of a job's commands. The first argument names one of the functions.
# The job's task runs `hold`, so the shell gets exactly what the commands would. It is reached through two FIFOs.

# ---- In the job's task. rf_source is the text of this file. ----

hold() {
    [ "${RUNFERRY_RANK:-0}.${SLURM_ARRAY_TASK_ID-}" = "0.${SLURM_ARRAY_TASK_MIN-}" ] || exit 0
    export rf_pipe="$GITHUB_WORKSPACE/.runferry-shell"
    rm -f "$rf_pipe".* && mkfifo -m 600 "$rf_pipe.in" "$rf_pipe.out" || exit
    echo "runferry: the shell waits in job ${SLURM_JOB_ID:-0} on ${SLURMD_NODENAME:-$(uname -n)} at $rf_pipe"
    exec 6<"$rf_pipe.in"
    read -r how TERM rf_size <&6
    export TERM rf_size
    if [ "$how" = has-terminal ]; then
        exec 7<&6
        sh -c 'export -p' >"$rf_pipe.out"
    else
        command -v script >/dev/null || { echo "error: a shell needs the program 'script' in the job" && exit 1; }
        exec 8>"$rf_pipe.facts"
        exec 7<"$rf_pipe.facts"
        type_keys <&6 | SHELL=$(command -v bash || command -v sh) \
            script -q -f -c 'set -- start_shell; eval "$rf_source"' /dev/null >"$rf_pipe.out" 6<&- 7<&-
    fi
    code=$(sed -n 's/^code //p' <&7)
    exit "${code:-129}"
}

type_keys() { # each line of input has keys, as printf's escapes, or the window's size
    terminal=
    while read -r kind first second; do
        [ "$terminal" ] || read -r leader terminal <&7
        case $kind in
        keys) printf %b "$first" ;;
        size) [ -z "$terminal" ] || stty rows "$first" cols "$second" <"$terminal" ;;
        esac
    done 2>/dev/null
    [ "$terminal" ] || read -r leader terminal <&7
    kill -HUP "$leader" 2>/dev/null # the user's terminal has gone
}

start_shell() { # on a terminal. It tells `hold` of that terminal and of its own end, through descriptor 8
    rm -f "$rf_pipe".*
    echo "$$ $(tty)" >&8
    stty sane rows "${rf_size% *}" cols "${rf_size#* }"
    unset rf_source rf_pipe rf_size
    if command -v bash >/dev/null; then
        bash --rcfile /dev/fd/9 -i 8>&- 9<<'END'
exec 9<&-
HISTFILE=/dev/null PS1='(runferry) \h \W \$ '
set +H
shopt -s lithist
history -s "( set -eo pipefail"$'\n'"${RUNFERRY_COMMANDS%$'\n'}"$'\n)'
END
    else
        history=$(mktemp) && echo 'sh -ec "$RUNFERRY_COMMANDS"' >"$history"
        echo "There is no bash here. If Up does not recall the commands, type: $(cat "$history")"
        HISTFILE=$history PS1='(runferry) $ ' sh -i 8>&-
    fi
    echo "code $?" >&8
}

# ---- Run by `runferry try`, beside the task. Both take the FIFOs' path, TERM, and the rows and columns. ----

relay() { # anywhere on the task's node
    exec 3<&0
    { echo "needs-terminal $2 $3 $4" && exec cat <&3; } >"$1.in" &
    cat "$1.out"
    kill $! 2>/dev/null || :
}

take_over() { # on a terminal in the task's container
    exec 8>"$1.in"
    echo "has-terminal $2 $3 $4" >&8
    eval "$(cat "$1.out")"
    cd "$PWD" && start_shell
}

"$@"
