"""What the client shows and saves."""
