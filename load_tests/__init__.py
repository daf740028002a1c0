"""Measures Trimaran against Triton. `make bench` runs `python -m load_tests.compare`; see also `scheduling`."""
