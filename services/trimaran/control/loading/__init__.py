"""Loads and unloads models: at start-up, after a poll, and on a call."""
