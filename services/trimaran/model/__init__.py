"""The words that every service shares: config, tensor, request and error."""
