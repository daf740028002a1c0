"""The gateway: speaks HTTP and gRPC, validates, and turns a call into one internal request."""
