"""The call handling that is the same for every protocol.

It authenticates, routes and dispatches calls, ends those whose caller loses access, and records metrics and usage.
"""
