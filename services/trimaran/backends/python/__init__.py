"""Triton's Python backend: runs a `model.py`, and gives it `triton_python_backend_utils`."""
