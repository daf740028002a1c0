"""Where workers run: Ray nodes, their agents, and the launchers."""
