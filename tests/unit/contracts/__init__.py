"""Tests of the data models that the services and agents exchange."""
