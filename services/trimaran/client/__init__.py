"""Calls any KServe v2 server. The commands, the analyzer and Ray Serve all go through here."""
