"""Deploys function versions, and keeps their status in line with their instances."""
