"""Tests of what the Helm charts render, and which values they reject."""
