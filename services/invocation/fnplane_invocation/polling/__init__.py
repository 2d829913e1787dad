"""Handles slow calls, whose callers get a 202 response and then poll for the result.

This covers serving the polls, storing the results, and reporting a call's position in the queue.
"""
