"""Decides from an attempt's objects whether it waits, runs or has ended, and why. Pure."""
