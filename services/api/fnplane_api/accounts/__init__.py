"""Accounts, their clients and their quotas."""
