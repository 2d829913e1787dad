"""Assets: files that a caller uploads once, and names in its calls."""
