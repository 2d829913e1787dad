"""Manages the credentials with which clusters pull images, charts, models and resources from private registries."""
