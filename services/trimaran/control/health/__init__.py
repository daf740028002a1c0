"""Probes' outcomes, and the layers of the deep health report that only control can see."""
