"""Finds a folder's Python requirements, and resolves them with uv to a lock file for Linux."""

from fnplane.bundling.requirements.discovery import Requirements, compatible_python, wanted_python
from fnplane.bundling.requirements.pins import Pins, resolve

__all__ = ["Pins", "Requirements", "compatible_python", "resolve", "wanted_python"]
