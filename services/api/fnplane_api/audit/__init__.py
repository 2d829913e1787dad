"""Listing an account's audit record."""
