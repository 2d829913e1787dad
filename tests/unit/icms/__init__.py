"""Tests of the `icms` service, which manages clusters and places instances."""
