"""The cluster's secret, and TLS."""
