# After the login files: makes sure that Slurm's commands are found, and gives the first node's address.
rf_slurm_path=$RUNFERRY_SLURM_PATH
unset RUNFERRY_SLURM_PATH
rf_find_slurm() { command -v srun >/dev/null || PATH=$PATH:$rf_slurm_path; }
rf_find_slurm

if [ "$SLURM_JOB_NUM_NODES" != 1 ] && [[ $(scontrol show node "$SLURMD_NODENAME") =~ NodeAddr=([^[:space:]]+) ]]; then
    RUNFERRY_HEAD=${BASH_REMATCH[1]}
fi
