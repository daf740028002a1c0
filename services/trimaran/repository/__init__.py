"""A model repository as data: its stores, its models' configs and the rules for them, and snapshots of their files."""
