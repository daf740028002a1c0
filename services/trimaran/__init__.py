"""Trimaran: an inference server that serves Triton model repositories to Triton's clients.

Only `trimaran.testing` and the names in `trimaran.backends.__all__` are public. The rest may change between releases.
"""

__version__ = "0.1.0"
