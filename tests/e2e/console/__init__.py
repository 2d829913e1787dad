"""End-to-end tests of the web console."""
