"""The `fnplane` command, and the one place where services are put together."""
