# shellcheck shell=sh
# The health check's two containers. Each ends with code 99 and a message if the node is unhealthy.
state=/runferry/state
judge() { said=$(rf_check) || { printf '%s\n' "$said" | tee /dev/termination-log; exit 99; }; }

before_job() { # [alone], if no container checks after the job
    judge
    [ $# = 1 ] || mkfifo -m 666 $state/alive || exit 0
}

# The job's container holds the FIFO open, so its end shows even if it is killed. It starts once this one reads.
after_job() {
    trap 'exit 0' TERM
    # This container is allotted no GPU. If it cannot pass now, its failure later would prove nothing.
    rf_check >/dev/null
    can_judge=$?
    cat $state/alive >/dev/null 2>&1 &
    wait $!
    [ -e $state/ended ] && [ ! -e $state/failed ] && exit 0
    [ $can_judge = 0 ] || { echo "The health check does not work beside the job, so it was not repeated" && exit 0; }
    judge
}
