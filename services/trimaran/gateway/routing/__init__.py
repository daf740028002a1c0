"""Which model version a request goes to, and which scheduler."""
