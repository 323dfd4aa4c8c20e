# shellcheck shell=sh
# For a `run` job of one task, which may start processes of its own on its GPUs or CPUs. Lightning and mpirun
# would refuse to if Slurm's variables said that there is one task, which they do not under a plain sbatch.
unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE
export SLURM_TASKS_PER_NODE="${SLURM_CPUS_PER_TASK:-1}"
