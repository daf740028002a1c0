"""The response cache: answers a repeated request without running its model."""
