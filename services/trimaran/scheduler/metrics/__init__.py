"""What the scheduler counts and measures. The reports package sends it out."""
