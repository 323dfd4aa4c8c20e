# The daemon's sbatch. The batch script takes the RUNFERRY_ variables away again, in rf_identify.
sbatch() {
    local path
    path=$(type -P sbatch)
    RUNFERRY_SLURM_PATH=${path%/*} RUNFERRY_SENT_PATH=$PATH RUNFERRY_SENT_LD_LIBRARY_PATH=$LD_LIBRARY_PATH \
        within "$rf_sbatch_seconds" sbatch "$@"
}

# Submits without the first list of nodes whose absence, by Slurm's word, leaves the job somewhere to run.
# Each component of the job must have an --exclude, which may be empty.
sbatch_avoiding() { # LOG 'NAME,NAME... NAME,NAME...' ARGUMENT...
    local log=$1 lists names word words
    read -ra lists <<<"$2"
    shift 2
    for names in "${lists[@]}" ''; do
        words=()
        for word; do
            case $word in
            --exclude=) words+=(${names:+"$word$names"}) ;;
            --exclude=*) words+=("$word${names:+,$names}") ;;
            *) words+=("$word") ;;
            esac
        done
        if [ -z "$names" ] || rf_sbatch_seconds=5 sbatch --test-only "${words[@]}" >/dev/null 2>&1; then break; fi
        echo "runferry: Slurm found no place for the job without $names, so it may run there" >>"$log"
    done
    sbatch "${words[@]}"
}

# Prints what the supervisor says as it starts, and leaves it running.
start_on_login_node() { # SUPERVISOR
    local path
    path=$(type -P sbatch)
    within "$rf_sbatch_seconds" cat <(
        exec setsid env -i "${job_environment[@]}" "RUNFERRY_SLURM_PATH=${path%/*}" "$BASH" "$1" </dev/null 2>&1
    )
}
