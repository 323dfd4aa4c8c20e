"""Follows a posted request to its verdict."""
