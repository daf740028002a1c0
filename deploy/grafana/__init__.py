"""Trimaran's Grafana dashboards, as code. `make dashboards` writes them into the Helm chart."""
