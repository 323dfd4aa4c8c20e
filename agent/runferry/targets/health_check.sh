# Runs the operator's health check on this node, in POSIX sh. If it fails, this prints why and returns 1.
# A check that could not be run, or that something else killed, says nothing of the node.
rf_check_node() { # SHELL SECONDS SCRIPT
    # The output goes to a file, since a hung driver would keep a pipe open for ever.
    rf_file=$(mktemp 2>/dev/null || mktemp -p /dev/shm) && command -v timeout >/dev/null ||
        { echo "runferry: the health check was not run, as it needs mktemp and timeout" >&2 && return 0; }
    rf_began=$(date +%s)
    {
        rm -f "$rf_file"
        { timeout -s KILL "$2" "$1" -c "$3" </dev/null >&3 2>&1; } 2>/dev/null
        rf_status=$?
        rf_said=$(tail -c 400 <&4 | tr -s '\000-\040' ' ')
    } 3>>"$rf_file" 4<"$rf_file"
    case $rf_status in
    0) return 0 ;;
    137 | 143)
        [ $(($(date +%s) - rf_began)) -ge "$2" ] || { echo "runferry: the health check was killed" >&2 && return 0; }
        rf_said="$rf_said(no result within $2 s)"
        ;;
    esac
    printf '%s\n' "${rf_said:-(exit code $rf_status)}"
    return 1
}
