"""Ends a job that has gone silent, and takes its stacks first. All of it runs on the cluster, without the daemon."""
