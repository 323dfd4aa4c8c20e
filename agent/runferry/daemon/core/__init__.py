"""What every stage builds on: the shared context, the way that loops run, and changes of phase."""
