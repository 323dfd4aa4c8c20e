# What every container runtime needs. The runtime's own file defines rf_choose_container, which sets rf_container
# to the words that go between the launcher and the task's shell. A path without a first slash is in rf_work.
rf_prepare_container() {
    local path
    for path in "${rf_sources_to_make[@]}"; do
        [[ $path == /* ]] || path=$rf_work/$path
        [ -e "$path" ] || mkdir -p "$path" || exit
    done
    rf_mount_list=$rf_work:$rf_work,$rf_output:$rf_output,$rf_summary:$rf_summary,$rf_dir/tmp:$rf_dir/tmp${rf_running:+,$rf_running:$rf_running}
    for path in "${rf_mounts[@]}"; do
        [[ $path == /* ]] || path=$rf_work/$path
        rf_mount_list+=,$path
    done
    rf_task_shell='sh'
    rf_choose_container
}
