"""Tests of how fnplane installs."""
