"""Delegated tokens: short-lived, and good only for calling a few functions."""
