"""Trimaran's Grafana dashboards, as code. `make dashboards` writes them into the Helm chart."""

import warnings

# The SDK prefers a newer form of dashboard, which older Grafanas cannot read.
warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
