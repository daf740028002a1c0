"""Other platforms' APIs. Each translates onto the gateway's one internal request."""
