"""Label assignment and losses of each head."""
