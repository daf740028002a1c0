"""The connection to control's gRPC API."""
