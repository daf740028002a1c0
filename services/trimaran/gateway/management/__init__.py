"""Every call but inference: metadata, model control, health and settings."""
