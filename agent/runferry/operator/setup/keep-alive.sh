# shellcheck shell=sh
# Starts runferry's daemon, or a standby if one is running. cron or scrontab runs this again and again.
set -a
MALLOC_ARENA_MAX=1
. "$rf_environment"
set +a
# Slurm hands the umask and the limits on to each job, and InfiniBand needs locked memory.
umask 022
# shellcheck disable=SC3045 # dash and bash both have these options
ulimit -S -l "$(ulimit -H -l)"
cd /
eval "exec $rf_command"
