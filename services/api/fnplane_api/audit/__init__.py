"""Lists an account's audit log."""
