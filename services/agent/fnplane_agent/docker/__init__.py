"""The `docker` runtime: an instance is a container, on Docker or Podman."""
