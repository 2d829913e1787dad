"""End-to-end tests of clusters and their agents."""
