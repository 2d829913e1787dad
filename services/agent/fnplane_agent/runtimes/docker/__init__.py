"""The `docker` runtime, which runs each instance as a container on Docker or Podman."""
