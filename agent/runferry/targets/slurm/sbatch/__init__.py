"""What a job asks of Slurm: its options, what they add up to, and the sbatch command."""
