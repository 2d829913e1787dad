"""The HTTP server: listeners, HTTP/1.1 and HTTP/2 connections, WebSocket upgrades, TLS and graceful shutdown."""
