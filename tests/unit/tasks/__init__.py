"""Unit tests of the `tasks` service, which runs batch tasks."""
