"""Talks to the API server: calls, watches, submits, the lease, and the checks of `doctor`."""
