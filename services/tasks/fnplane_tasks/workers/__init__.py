"""The API through which a task's worker reports progress and uploads files."""
