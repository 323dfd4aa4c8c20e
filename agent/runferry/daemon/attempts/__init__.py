"""Attempts: gets the source to a target, and submits, observes, reads and cancels jobs there."""
