"""Stored function versions, with their deployments, sharing and traffic splits. Other features build on them."""
