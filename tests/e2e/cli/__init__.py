"""End-to-end tests of the `fnplane` command and the Python client."""
