"""Summarizes whether each function would serve a call, and why not."""
