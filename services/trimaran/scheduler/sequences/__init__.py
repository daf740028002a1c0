"""Sequence batching: every request of a sequence reaches one instance, in order."""
