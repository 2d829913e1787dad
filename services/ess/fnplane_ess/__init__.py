"""The `ess` service, an encrypted secret store.

Users never call it directly: `api` and `tasks` write their secrets, and agents fetch them.
"""
