"""Assets: files that a caller uploads once, and then refers to by id in its function calls."""
