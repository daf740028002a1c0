"""Links: the connections that carry requests between gateways, schedulers and workers."""
