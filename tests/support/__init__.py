"""Harnesses, stand-ins and builders that the tests share. This package holds no tests."""
