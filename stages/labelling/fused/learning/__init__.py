"""What human boxes and verdicts teach the fused labels, and what to ask a person next."""
