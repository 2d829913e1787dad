"""The agent, which runs one cluster's instances. It connects to the control plane, never the reverse."""
