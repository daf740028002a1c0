"""A revision that workers run: its queue, its instances, and the batches between the two."""
