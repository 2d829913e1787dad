"""Secrets, which are JSON objects that are stored under paths and keep their latest few versions."""
