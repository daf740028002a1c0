"""Control: holds the wanted state, reconciles workers to it and publishes the catalog."""
