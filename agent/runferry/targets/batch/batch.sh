# What a batch script does, in order. The outer shell claims the attempt, checks the nodes and leaves the markers.
# The inner one makes the environment and starts task.sh, which alone sees the job's variables and secrets.
. "$rf_dir/job/values.sh" || exit
if ! declare -F rf_identify rf_prepare rf_launch rf_on_each_node >/dev/null; then
    echo "runferry: the scheduler's shell file lacks one of the functions that job.sh asks for" >&2
    exit 1
fi
rf_identify
rf_claim
rf_begin
[ -z "$rf_go_ahead_seconds" ] || rf_await_go_ahead "$rf_go_ahead_seconds"
[ -z "$rf_health_lines" ] || rf_check_before_job
rf_reserve_port
( # Login files and `setup` are not run in a function, where their `declare` would make local variables.
    trap - INT QUIT
    exec 6>&- # the outer shell holds the port
    if [ "$rf_logs_in" ]; then # as `bash -l` does
        [ ! -r /etc/profile ] || . /etc/profile
        for rf_file in ~/.bash_profile ~/.bash_login ~/.profile; do
            [ ! -r "$rf_file" ] || { . "$rf_file"; break; }
        done
        rf_plain_shell
    fi
    rf_prepare
    rf_check_out && cd "$rf_work" || exit
    export GITHUB_WORKSPACE=$rf_work GITHUB_OUTPUT=$rf_output GITHUB_STEP_SUMMARY=$rf_summary
    export RUNNER_TEMP=$rf_dir/tmp
    mkdir -p "$RUNNER_TEMP" || exit
    # Each job has another folder, so ccache would never hit if it compared absolute paths.
    export CCACHE_BASEDIR=$rf_work CCACHE_NOHASHDIR=1
    export RUNFERRY_SHARED=$rf_shared RUNFERRY_CACHE=$rf_cache
    set -e
    eval "$rf_setup"$'\n:' # without the colon, a last line such as `[ -e x ] && y` would end the job
    rf_plain_shell
    cd "$rf_work" || exit
    rf_before_launch
    [ -z "$rf_is_watched" ] || rf_start_watchdog
    [ -z "$rf_image_name" ] || rf_prepare_container
    rf_supervise rf_start_tasks
) &
rf_conclude
