"""What users ask of tasks."""
