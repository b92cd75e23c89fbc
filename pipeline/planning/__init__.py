"""From a request to a plan: image ids, splits, shards and model revisions."""
