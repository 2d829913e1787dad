"""Registers, lists, updates and deletes functions and their versions."""
