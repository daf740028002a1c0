"""Decides on which node and device each instance runs."""
