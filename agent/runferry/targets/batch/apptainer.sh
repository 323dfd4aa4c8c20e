# Runs a job's tasks in its image with Apptainer.
rf_choose_container() {
    rf_use_cached_image apptainer sif
    if [ "$rf_is_image_file" ]; then
        rf_image=$rf_image_name
    elif [ -z "$rf_image" ]; then
        rf_image=$rf_dir/job/private/image-$rf_part.sif
        rm -f "$rf_image"
        rf_apptainer_pull "$rf_image" "$rf_image_name" || exit
    fi
    local action=exec
    [ -z "$rf_has_entrypoint" ] || action=run
    rf_container=(apptainer "$action" --no-home ${rf_has_gpus:+--nv} --bind "$rf_mount_list" --pwd "$rf_work" "$rf_image")
}

rf_apptainer_pull() ( # a subshell, so that the job does not get the login
    . "$rf_dir/job/private/login"
    apptainer pull "$@"
)
rf_pull() { rf_apptainer_pull "$2" "docker://$rf_image_host/$rf_image_path@$1"; }
rf_allows_http() { [[ $APPTAINER_NOHTTPS =~ ^(1|[tT].*)$ ]]; }
