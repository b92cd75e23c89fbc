"""The run directory: its plan, lock, results and published files."""
