"""The `apikeys` service: it manages API keys and console sessions, and signs admin and service tokens."""
