"""What the scheduler tells others: the metrics page, health, and each revision's activity."""
