"""Splits a function's calls between its versions, and tells the `invocation` service where to send calls."""
