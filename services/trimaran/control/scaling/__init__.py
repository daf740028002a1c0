"""How many instances each model has: by the operator's word, by its load, and within a memory budget."""
