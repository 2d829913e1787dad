"""Tests of dispatchers, workers and the protocol between them."""
