"""Storage for large files, such as assets and results."""
