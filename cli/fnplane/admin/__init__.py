"""The implementations of the admin commands: backup and restore, doctor, cluster set-up, migrate and generate-secrets."""
