"""Tests of the `ess` secrets service."""
