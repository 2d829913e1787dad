"""The parts of an instance that all runtimes share: its state, identity, secrets, health monitor and metrics."""
