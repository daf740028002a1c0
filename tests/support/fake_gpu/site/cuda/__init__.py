"""Hides the real cuda-python from a process that has this folder on its path."""
