# shellcheck shell=sh
# Runs once for each task, in the job's container if it has one. It is POSIX sh, since an image may have no bash.
export RUNFERRY_RANK="${RUNFERRY_RANK:-0}" RUNFERRY_NODE_RANK="${RUNFERRY_NODE_RANK:-0}"
export RUNFERRY_LOCAL_RANK="${RUNFERRY_LOCAL_RANK:-0}"
rf_job=${0%/*} rf_bash=$(command -v bash) # found first, since the job may set a PATH that has none
. "$rf_job/variables.sh" || exit          # it also sets the script's arguments
[ -z "$rf_has_secrets" ] || . "$rf_job/private/secrets" || exit
rf_offer_stacks "$rf_job" "${rf_mark-}" "$rf_running"
[ -z "$rf_running" ] || true >"$rf_running/$RUNFERRY_NODE_RANK"
unset rf_mark rf_running
[ -z "$rf_directory" ] || cd -- "$rf_directory" || exit
[ -z "$rf_is_script" ] || exec "$rf_job/script" "$@"
export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"
[ "$rf_bash" ] || exec /bin/sh -e "$rf_job/script"
# bash expands BASH_ENV, so the path is handed over in a variable.
export rf_bash_env="${BASH_ENV-}" rf_on_error="$rf_job/on_error.sh" BASH_ENV='$rf_on_error'
exec "$rf_bash" -eo pipefail "$rf_job/script"
