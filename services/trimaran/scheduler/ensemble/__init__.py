"""Ensembles: each request runs as a graph of calls to other models."""
