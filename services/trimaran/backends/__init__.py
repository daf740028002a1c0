"""One module per runtime, imported only by the worker that needs it."""
