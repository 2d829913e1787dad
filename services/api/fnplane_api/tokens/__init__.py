"""Delegated tokens: short-lived credentials that can only call a few named functions."""
