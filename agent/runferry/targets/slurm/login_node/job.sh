# The login node's part of a batch script.
rf_identify() { rf_id=$RUNFERRY_CLAIM rf_slurm_path=$RUNFERRY_SLURM_PATH; }
rf_on_each_node() { "$@"; }
rf_launch() { exec "$@"; }

rf_prepare() {
    unset RUNFERRY_CLAIM RUNFERRY_SLURM_PATH
    export RUNFERRY_NODES=1 RUNFERRY_HEAD=$HOSTNAME
}

rf_before_launch() {
    command -v sbatch >/dev/null || PATH=$PATH:$rf_slurm_path
    rf_offer_sbatch
}
