"""Calls that return 202: their polls, their queue positions, and the storage of their results."""
