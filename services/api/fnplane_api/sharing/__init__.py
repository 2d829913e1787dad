"""Which other accounts may list and call a function."""
