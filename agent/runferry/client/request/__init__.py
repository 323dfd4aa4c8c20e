"""Puts a request together and posts it."""
