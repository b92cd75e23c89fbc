"""The `caption` stage: generation and post-processing."""
