# The outer shell checks the nodes before the job and after its failure. It has none of the job's variables or
# secrets. rf_check_nodes prints a line for each unhealthy node, which goes into a report that the daemon reads.
rf_report=$rf_dir/job/unhealthy.$rf_part.txt
rf_forget_reports() { rm -rf "$rf_dir/job/unhealthy.${rf_array:+$rf_part.}"*; }

rf_find_unhealthy() {
    local found
    found=$(rf_check_nodes)
    [ "$found" ] || return 1
    printf '%s\n' "$found" >"$rf_report"
    sed 's/^\([^ ]*\) /runferry: the health check failed on \1: /' <<<"$found" >&2
}

rf_check_after_job() {
    local code=$?
    rf_forget_reports # the job may have left one
    [ "$code" = 0 ] || [ "$rf_how" = stopped ] || rf_find_unhealthy
    return "$code"
}

rf_forget_reports # of a run before a requeue
rf_find_unhealthy && exit 1
trap 'rf_check_after_job; rf_mark_end' EXIT
