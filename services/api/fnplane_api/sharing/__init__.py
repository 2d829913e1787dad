"""Manages a function's authorized parties: the other accounts that may list and call it."""
