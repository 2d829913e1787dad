"""Splits a function's calls between its versions, and publishes the resulting routes to `invocation`."""
