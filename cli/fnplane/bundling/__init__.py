"""Turns a folder into a bundle: lists its files, resolves its requirements, and uploads what the server lacks."""
