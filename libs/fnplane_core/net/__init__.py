"""Networking helpers: the egress guard, TLS trust, host names and HTTP/2 streams."""
