"""The `fnplane cluster` commands."""
