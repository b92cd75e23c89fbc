"""One module a stage: what is computed, never where or when."""
