"""What all batch schedulers share. `scheduler` says what one must add, and `target` makes a target of it."""
