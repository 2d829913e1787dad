"""Tests of the launcher that start no control plane."""
