"""The logs of a function's instances."""
