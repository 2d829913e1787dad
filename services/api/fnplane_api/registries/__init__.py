"""The credentials with which clusters pull from private registries."""
