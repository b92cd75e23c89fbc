"""The stage graph, the run store, what is stale, and execution on Ray."""
