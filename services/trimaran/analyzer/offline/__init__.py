"""Answers a file of rows."""
