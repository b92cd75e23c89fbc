"""The step graph, and the fingerprinted jobs that a plan calls for."""
