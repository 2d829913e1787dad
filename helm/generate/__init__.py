"""Generates the chart files that are derived from the code.

`python -m helm.generate` writes them, and a test fails if any is out of date.
"""
