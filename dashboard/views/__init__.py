"""One module a page. Its `build_context` turns a snapshot and a typed query into its template's variables."""
