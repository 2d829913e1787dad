"""End-to-end tests, which start a control plane and use it through its API, CLI and console."""
