"""Mixed traffic against a real cluster while its parts are killed, frozen and cut off. `make chaos` runs it."""
