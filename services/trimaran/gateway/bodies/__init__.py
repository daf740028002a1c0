"""Large requests and answers: their memory limits, and the work on them that leaves the event loop."""
