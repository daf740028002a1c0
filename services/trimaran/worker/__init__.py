"""The worker: runs one model instance on one device."""
