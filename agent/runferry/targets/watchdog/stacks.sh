# shellcheck shell=sh
# The stacks of a job's processes on one node. Taking them ends no process. results/stacks.py reads the lines.

rf_processes() { # MARK, which each of them has in its environment
    grep -lsa "rf_attempt=$1" /proc/[0-9]*/environ | while read -r rf_file; do
        ! tr '\0' '\n' 2>/dev/null <"$rf_file" | grep -qxF "rf_attempt=$1" || echo "$rf_file" | cut -d/ -f3
    done
}

rf_print_stacks() { # MARK
    rf_count=0
    for rf_pid in $(rf_processes "$1"); do
        read -r rf_program <"/proc/$rf_pid/comm" || continue
        case $rf_program in # these only wait for others
            sh | bash | dash | make | cat | tee | tail | timeout | srun | mpirun* | mpiexec* | orte* | prte* | hydra_*) continue ;;
        esac
        case $(readlink "/proc/$rf_pid/exe") in */bash | */dash) continue ;; esac # a script goes by its own name
        if rf_file=$(rf_python_stack_file); then # one at a time, since forks share that file
            rf_python_stack | rf_print_line
        else
            rf_stack_by_debugger | rf_print_line &
            [ $((rf_count += 1)) -lt 4 ] || { wait; rf_count=0; } # a debugger takes of the job's memory
        fi
    done 2>/dev/null
    wait
}

# Whether one of the process's sets of signals holds that of sitecustomize.py, which is 60.
rf_has_signal() { grep -Eq "^($1):..[89a-f]" "/proc/$rf_pid/status"; }

# Fails for a process that would not answer the signal, since that would end it.
rf_python_stack_file() {
    rf_has_signal SigCgt && ! rf_has_signal SigBlk || return
    # shellcheck disable=SC2010,SC2012
    ls -l "/proc/$rf_pid/fd" | sed -n "s|.* \([0-9]*\) -> /dev/shm/runferry-stack\..*|/proc/$rf_pid/fd/\1|p" | grep -m 1 .
}

# This and the next print a line for each frame, innermost first: FUNCTION (FILE:LINE) or FUNCTION (LIBRARY).
rf_python_stack() {
    true >|"$rf_file" && kill -60 "$rf_pid" || return
    rf_tries=0
    until [ -s "$rf_file" ] && ! rf_has_signal 'ShdPnd|SigBlk' || [ $((rf_tries += 1)) -gt 100 ]; do sleep 0.02; done
    sed -n 's/^  File "\(.*\)", line \([0-9?]*\) in \(.*\)/\3 (\1:\2)/p' "$rf_file"
}

rf_is_python() { grep -Eq '/(lib)?python[23][^/]*$' "/proc/$rf_pid/maps"; }

rf_stack_by_debugger() {
    export DEBUGINFOD_URLS=''
    if rf_is_python; then # its native frames would say nothing
        timeout 10 py-spy dump --nonblocking --full-filenames --pid "$rf_pid" | sed -n '/^    /,${/^    /!q;s/^ *//p;}'
    elif command -v eu-stack >/dev/null; then
        timeout 10 eu-stack -1 -m -s -p "$rf_pid" | tr '\n#' ' \n' |
            sed -nE 's/^[0-9]+ +0x[0-9a-f]+ (.*)- ([^ ]+) *$/\1(\2)/p; s/^[0-9]+ +0x[0-9a-f]+ (.*)- ([^ ]+) +([^:]+:[0-9]+).*/\1(\3)/p'
    else
        timeout 10 gdb -nx -batch -iex 'set auto-load off' -iex 'set print frame-arguments none' -p "$rf_pid" -ex 'bt 100' |
            sed -nE 's/^#[0-9]+ +(0x[0-9a-f]+ in )?(.*) \([^()]*\)( (at|from) (.*))?$/\2 (\5)/p'
    fi </dev/null
}

rf_print_line() {
    rf_frames=$(sed -E -e 's,\(/.*/((site|dist)-packages/),(\1,' -e '$!s/$/ <- /' \
        -e 's,\((/.*/attempts/[^/]+/work[.0-9]*|/runferry/workspace)/(\./)?,(,' | tr -d '\n' | cut -c1-8000)
    rf_parent=$(sed -n 's/^PPid:.//p' "/proc/$rf_pid/status")
    rf_ranks=$(tr '\0' '\n' <"/proc/$rf_pid/environ" |
        sed -nE 's/^(RANK|OMPI_COMM_WORLD_RANK|PMIX?_RANK|SLURM_PROCID|RUNFERRY_RANK)=[0-9]+$/ &/p' | tr -d '\n')
    printf 'runferry: stack of %s (node=%s pid=%s parent=%s%s): %s\n' \
        "$rf_program" "$(uname -n)" "$rf_pid" "$rf_parent" "$rf_ranks" "$rf_frames"
}

# Only for a job that is being ended. A Python that did not load sitecustomize.py prints its stack when it is aborted.
# All else stands still meanwhile, or the first one's end would end the others.
rf_abort_other_pythons() { # MARK
    command -v prlimit >/dev/null && ! command -v py-spy >/dev/null || return 0
    rf_pids=$(rf_processes "$1")
    for rf_pid in $rf_pids; do kill -STOP "$rf_pid"; done
    rf_left=50
    for rf_pid in $rf_pids; do
        rf_is_python && ! rf_has_signal SigCgt && prlimit --core=0 --pid "$rf_pid" || continue
        [ $((rf_left -= 1)) -ge 0 ] && read -r rf_program <"/proc/$rf_pid/comm" || continue
        { echo && rf_print_line </dev/null; } | timeout 1 tee -a "/proc/$rf_pid/fd/2" >/dev/null
        kill -ABRT "$rf_pid" && kill -CONT "$rf_pid"
        rf_tries=0
        while [ -e "/proc/$rf_pid/exe" ] && [ $((rf_tries += 1)) -lt 10 ]; do sleep 0.1; done
    done
    for rf_pid in $rf_pids; do kill -CONT "$rf_pid"; done
} 2>/dev/null
