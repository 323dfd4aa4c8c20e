"""The daemon as a process: signals, reloads, its log, and what it tells operators of itself."""
