"""What a task's worker reports and uploads."""
