"""Sends load to a server, and measures what comes back."""
