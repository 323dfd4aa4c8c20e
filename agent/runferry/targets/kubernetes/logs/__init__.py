"""Streams each container's log, and holds it until the daemon has stored it."""
