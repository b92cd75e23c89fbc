"""The executors, and the workers that run jobs."""
