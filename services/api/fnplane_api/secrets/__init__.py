"""Function secrets. Their values are stored in `ess`, and this service stores only their names."""
