"""The Slurm jobs that a job submits itself."""
