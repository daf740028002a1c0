pool: default
