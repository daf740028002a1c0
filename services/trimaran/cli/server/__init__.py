"""The processes of a server: which to run, their ports, and the supervisor that keeps them running."""
