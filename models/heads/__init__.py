"""Detection heads, their layers and their post-processing."""
