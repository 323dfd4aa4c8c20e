# The outer shell checks the nodes before the job and after its failure. It has none of the job's variables or
# secrets. Each unhealthy node gets a line in a report, which the daemon reads.
rf_check_before_job() {
    rf_forget_reports # of a run before a requeue
    rf_find_unhealthy && exit 1
    trap 'rf_check_after_job; rf_mark_end' EXIT
}

rf_check_after_job() {
    local code=$?
    rf_forget_reports # the job may have left one
    [ "$code" = 0 ] || [ "$rf_how" = stopped ] || rf_find_unhealthy
    return "$code"
}

rf_forget_reports() { rm -rf "$rf_dir/job/unhealthy.${rf_array:+$rf_part.}"*; }

rf_find_unhealthy() {
    local found definitions
    definitions=$(declare -p "${!rf_health_@}" && declare -f rf_check rf_node_name rf_report_node)
    found=$(rf_on_each_node bash -c "$definitions; rf_report_node")
    [ "$found" ] || return 1
    printf '%s\n' "$found" >"$rf_dir/job/unhealthy.$rf_part.txt"
    sed 's/^\([^ ]*\) /runferry: the health check failed on \1: /' <<<"$found" >&2
}

rf_report_node() {
    local said
    said=$(rf_check) || printf '%s %s\n' "$(rf_node_name)" "$said"
}
