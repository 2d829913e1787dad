"""Tests of the container runtime on Docker and Podman, and of the systemd units."""
