"""The `fnplane` command and the Python client."""
