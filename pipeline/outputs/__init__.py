"""User-facing outputs of a run: labels, exports, summaries and review batches."""
