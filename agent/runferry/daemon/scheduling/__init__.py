"""Scheduling: decides which jobs of a request may go next, and when the request has its verdict."""
