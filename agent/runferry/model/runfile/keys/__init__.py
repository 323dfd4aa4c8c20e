"""The keys of a run file."""
