"""The gRPC and WebSocket frontend, and the sticky sessions that keep a client on one instance."""
