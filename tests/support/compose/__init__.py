"""The harness that runs docker-compose.yaml, and stand-ins for its images."""
