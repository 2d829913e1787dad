"""The jobs and sidecars that the control plane's Helm chart and Compose file run, each with `python -m`."""
