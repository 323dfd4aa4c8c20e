"""The daemon's decisions, as pure functions of the record."""
