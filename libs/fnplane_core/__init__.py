"""What every service stands on: the three ports, identity, the scaffold, control loops and typed clients."""
