"""Private container engines, registries and images for tests."""
