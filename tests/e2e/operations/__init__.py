"""End-to-end tests of running the control plane: start-up, shutdown, backups and faults."""
