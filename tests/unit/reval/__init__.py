"""Tests of chart validation, using the real Helm, a real registry and HTTPS servers on loopback."""
