"""Which version gets a request: weights, shadows and canaries."""
