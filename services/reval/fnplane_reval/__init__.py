"""Validates and renders Helm charts. It stores nothing."""
