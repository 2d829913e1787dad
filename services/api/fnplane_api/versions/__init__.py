"""The stored records of function versions, with their deployments, sharing and traffic splits.

The other packages of `api` read and write these records.
"""
