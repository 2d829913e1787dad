"""The `ess` service, an encrypted secret store.

Users never call it directly. The `api` and `tasks` services write users' secrets to it, and agents fetch them.
"""
