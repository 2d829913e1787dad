"""Charts, against the real helm, a real registry and HTTPS servers on loopback."""
