"""Tests of the `invocation` service."""
