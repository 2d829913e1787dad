"""Reads instances' logs, masks the secrets in them, and ships them to the control plane."""
