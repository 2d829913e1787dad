"""Typed HTTP clients, one module for each service. The request and response models are in `fnplane_contracts`."""
