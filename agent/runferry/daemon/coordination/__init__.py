"""Shares targets and requests with other daemons, and GitHub's limits with other callers."""
