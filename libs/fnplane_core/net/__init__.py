"""Networking helpers: limits on which hosts outbound connections may reach, trusted CAs and HTTP/2 streams."""
