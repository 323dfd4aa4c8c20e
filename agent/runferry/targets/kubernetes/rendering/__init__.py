"""Turns a job into the objects that are sent, and applies the target's policy. Pure."""
