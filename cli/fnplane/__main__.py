"""Runs the `fnplane` command as `python -m fnplane`."""

from fnplane.main import app

app(prog_name="fnplane")
