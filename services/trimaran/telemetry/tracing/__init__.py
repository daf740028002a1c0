"""Traces. Schedulers send their spans back with a request's final response, and only gateways export them."""
