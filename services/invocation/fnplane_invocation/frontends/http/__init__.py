"""The HTTP frontend, which serves direct calls, and calls through NVCF's `pexec` and `exec` APIs."""
