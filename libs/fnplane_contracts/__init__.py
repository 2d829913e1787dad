"""The API's data models and validation rules.

This package does no I/O, and imports only the standard library and pydantic.
"""
