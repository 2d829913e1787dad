"""Implements `fnplane deploy` and `fnplane rollback`.

It compares a function's description with the function's live state, plans the steps of a rollout, and runs them.
"""
