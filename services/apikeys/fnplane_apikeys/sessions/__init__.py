"""Tracks which sign-in sessions of the web console are still valid.

The console has no database of its own, so every console process asks this service.
"""
