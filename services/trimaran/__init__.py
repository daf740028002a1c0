"""Trimaran: an inference server that serves Triton model repositories to Triton's clients.

Only `trimaran.testing` is public. Every other module may change between releases.
"""

__version__ = "0.1.0"
