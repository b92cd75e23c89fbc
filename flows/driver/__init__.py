"""The driver process that runs Prefect and Ray, and its progress display."""
