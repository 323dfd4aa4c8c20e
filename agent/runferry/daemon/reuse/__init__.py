"""Reuse: lets a job take an earlier job's pass in place of a run."""
