"""Tests of the rules for tasks."""
