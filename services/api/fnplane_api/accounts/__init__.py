"""The stored records of accounts, with their limits, their clients and their earlier deletions.

The routes that change these records are in `account_admin`.
"""
