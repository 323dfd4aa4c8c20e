"""Verdict: turns an ended attempt into a retry, or into its job's result."""
