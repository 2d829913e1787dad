"""Generates the chart files and documentation that are derived from the code.

`python -m helm.generate` writes them, and a test fails if any is out of date.
"""
