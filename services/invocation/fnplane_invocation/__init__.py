"""The `invocation` service, which receives function calls over HTTP, WebSocket and gRPC and relays them to workers."""
