"""Tests of the `apikeys` service."""
