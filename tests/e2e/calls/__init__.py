"""End-to-end tests of calls to functions over HTTP, gRPC, WebSocket and the OpenAI API."""
