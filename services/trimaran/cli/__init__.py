"""The `trimaran` command: one module per subcommand, and the supervisor."""
