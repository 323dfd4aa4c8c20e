"""What the client and the daemon send each other. docs/protocol.md describes it."""
