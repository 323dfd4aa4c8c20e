# bash reads this as BASH_ENV before a job's `run`, so that the log names the command that ends the job.
# The job's own BASH_ENV, which an image may set, takes its place again.
unset BASH_ENV rf_on_error
if [ "$rf_bash_env" ]; then
    export BASH_ENV=$rf_bash_env
    [ ! -r "$BASH_ENV" ] || . "$BASH_ENV"
fi
unset rf_bash_env

rf_name_command() { # CODE LINE COMMAND PIPE_LENGTH. The command is as it was written, with no variable expanded.
    local command=${3%%$'\n'*}
    [[ $- == *e* && $1 != 143 ]] || return 0 # with 143 it was told to stop
    # Of a pipeline bash gives only the last command, so the line is read from the script.
    [ "$4" = 1 ] || mapfile -t -s $(($2 - 1)) -n 1 command <"${BASH_SOURCE[1]}" || :
    printf 'runferry: line %s failed with code %s: %s\n' "$2" "$1" "${command-}" >&3 || :
}
trap '{ rf_name_command "$?" "$LINENO" "$BASH_COMMAND" "${#PIPESTATUS[@]}"; } 3>&2 2>/dev/null' ERR
