"""Implements the admin commands: backup, restore, doctor, cluster set-up, migrate and generate-secrets."""
