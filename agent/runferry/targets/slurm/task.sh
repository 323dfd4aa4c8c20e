# shellcheck shell=sh
# Slurm's part of task.sh.
export RUNFERRY_RANK="$SLURM_PROCID" RUNFERRY_NODE_RANK="$SLURM_NODEID" RUNFERRY_LOCAL_RANK="$SLURM_LOCALID"
if [ "$rf_proof" ]; then # see launch.sh
    rf_own_proof=$rf_proof.$SLURM_NODEID
    true >>"$rf_own_proof" || exit
    unset rf_proof
fi
