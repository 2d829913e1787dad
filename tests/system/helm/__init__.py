"""Tests of what the Helm charts render and refuse."""
