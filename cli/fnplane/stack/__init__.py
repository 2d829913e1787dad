"""What the control plane's chart and Compose file run beside the services. Each program is `python -m` of a module."""
