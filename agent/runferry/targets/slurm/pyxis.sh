# Runs a job's tasks in its image through pyxis, which adds options to srun.
# The container has no name, so it runs its entrypoint and goes when its srun ends.
rf_container_needs_srun=1
rf_choose_container() {
    rf_use_cached_image enroot sqsh
    rf_container=("--container-image=${rf_image:-$rf_image_name}" "--container-mounts=$rf_mount_list")
    rf_container+=("--container-workdir=$rf_work" --no-container-mount-home)
    if [ "$rf_has_entrypoint" ]; then rf_container+=(--container-entrypoint); else rf_container+=(--no-container-entrypoint); fi
}
