"""Batchers decide what runs next. They do no I/O, and are given the time."""
