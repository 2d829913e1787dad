"""Implements `fnplane deploy` and `fnplane rollback`.

This package compares the function that a user's file describes with the function's live state. It then plans the steps
that close the gap, and runs them. One such change is called a rollout.
"""
