"""One reader for each annotation, table and class list format."""
