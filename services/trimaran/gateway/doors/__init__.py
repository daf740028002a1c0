"""The front doors that other platforms' clients use. Each translates onto the gateway's one internal request."""
