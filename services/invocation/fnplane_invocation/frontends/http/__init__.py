"""The HTTP frontend, which serves direct calls, `pexec` and `exec`, and runs the other frontends' handlers."""
