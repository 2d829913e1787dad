"""What an instance has on every runtime: its state, identity, secrets, health monitor and metrics."""
