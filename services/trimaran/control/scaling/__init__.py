"""How many instances each model has: as an operator asks, by its load, and within a memory budget."""
