"""Reservations, which keep some of a cluster's GPUs for one account."""
