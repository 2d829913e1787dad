"""Tests of the `fnplane` command and the Python client that need no control plane."""
