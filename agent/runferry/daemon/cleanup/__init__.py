"""Clean-up: removes orphans, expired workspaces, unused caches and old state."""
