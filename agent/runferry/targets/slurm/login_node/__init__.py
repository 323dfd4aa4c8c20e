"""Jobs with `login-node: true`, which run beside sbatch and not through it."""
