"""The scheduler: owns each model's queue, forms batches, walks ensembles and keeps statistics."""
