"""The `process` runtime, which runs each instance as a process group on the agent's host, with no isolation."""
