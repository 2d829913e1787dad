"""Unit tests of the launcher. They start no control plane."""
