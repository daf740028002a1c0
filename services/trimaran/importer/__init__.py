"""`trimaran import`: makes a repository entry from a model in another form, and runs none of its code."""
