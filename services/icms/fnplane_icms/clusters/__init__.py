"""The registry of clusters."""
