"""API keys, signing keys, and the tokens of admins and services."""
