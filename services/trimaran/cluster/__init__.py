"""Where workers run: the Ray node, the launchers and the machine's resources."""
