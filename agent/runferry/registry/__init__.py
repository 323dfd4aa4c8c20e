"""A client for image registries."""
