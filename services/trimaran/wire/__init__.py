"""How services talk: links, their messages, and the control API."""
