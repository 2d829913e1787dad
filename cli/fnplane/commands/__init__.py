"""The commands. Each imports what it needs only when it runs, so that `--help` and `up` start quickly."""
