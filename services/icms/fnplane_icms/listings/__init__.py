"""Lists the GPUs, instance types, regions and clusters that an account can deploy on, and what it is using."""
