"""The tests of fnplane. `support` holds the harnesses, and every other package holds tests."""
