"""The `trimaran` command."""
