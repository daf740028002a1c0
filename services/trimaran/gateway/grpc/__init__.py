"""KServe v2 and Triton's extensions over gRPC: one servicer, and two transports that can carry it."""
