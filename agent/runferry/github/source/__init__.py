"""Gets a commit's files from GitHub."""
