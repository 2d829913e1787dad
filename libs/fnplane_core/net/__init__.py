"""Networking helpers: the egress guard, TLS trust and HTTP/2 streams."""
