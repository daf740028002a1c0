"""Who may call what: credentials, roles, rate limits and the audit log."""
