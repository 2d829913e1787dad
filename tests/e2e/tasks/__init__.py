"""End-to-end tests of batch tasks."""
