"""How jobs stand, from what squeue and sacct print."""
