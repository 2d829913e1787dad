"""Tests of the manual, and of the docstrings from which its reference pages are generated."""
