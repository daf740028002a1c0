"""Reads and validates one model's files. `trimaran.repository.read` is the way in.

Clients match on the phrases of Triton's errors, so a message keeps that phrase and puts its help after it.
"""
