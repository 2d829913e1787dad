"""Tests of docker-compose.yaml and the Dockerfiles. They need root."""
