"""Sends the source into a `run` job's pods, and fetches the files that they wrote."""
