"""The tokens that this plane signs."""
