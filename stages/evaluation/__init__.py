"""The `evaluate` stage: predictions, latency, forgetting and the report."""
