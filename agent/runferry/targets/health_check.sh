# shellcheck shell=sh
# Runs the operator's health check on this node, in POSIX sh. If it fails, this prints why and returns 1.
# A check that could not be run, or that something else killed, says nothing of the node.
# shellcheck disable=SC2120 # it sets its own arguments
rf_check() {
    eval "set -- $rf_health_lines"
    rf_each='for rf_line; do
        rf_number=$((rf_number + 1))
        eval "$rf_line" || { rf_code=$?; echo "(line $rf_number exited with code $rf_code)"; exit $rf_code; }
    done'
    # The output goes to a file, since a hung driver would keep a pipe open for ever.
    rf_file=$(mktemp 2>/dev/null || mktemp -p /dev/shm) && command -v timeout >/dev/null ||
        { echo "runferry: the health check was not run, as it needs mktemp and timeout" >&2 && return 0; }
    rf_began=$(date +%s)
    {
        rm -f "$rf_file"
        { timeout -s KILL "$rf_health_seconds" "$rf_health_shell" -c "$rf_each" health_check "$@" </dev/null >&3 2>&1; } 2>/dev/null
        rf_status=$?
        rf_said=$(tail -c 400 <&4 | tr -s '\000-\040' ' ')
    } 3>>"$rf_file" 4<"$rf_file"
    case $rf_status in
    0) return 0 ;;
    137 | 143)
        [ $(($(date +%s) - rf_began)) -ge "$rf_health_seconds" ] ||
            { echo "runferry: the health check was killed" >&2 && return 0; }
        rf_said="$rf_said(no result within $rf_health_seconds s)"
        ;;
    esac
    printf '%s\n' "${rf_said:-(exit code $rf_status)}"
    return 1
}
