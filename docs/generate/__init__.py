"""Generates the manual's reference pages for the API, the commands, the settings and the metrics from the code.

`make generate` writes them, and a test fails if any is out of date.
"""
