"""Small things that all of the model uses."""
