"""What a request is made of, from its submission to its outcome."""
