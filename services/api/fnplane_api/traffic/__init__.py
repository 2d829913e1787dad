"""Splitting a function's calls between its versions."""
