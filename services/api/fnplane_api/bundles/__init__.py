"""Bundles: the folders of code and weights that functions and tasks run in."""
