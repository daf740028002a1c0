"""This machine: its CPUs, memory, GPUs, processes and cached files."""
