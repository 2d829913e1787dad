"""End-to-end tests of defining, deploying, scaling and observing functions."""
