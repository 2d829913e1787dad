"""What agents ask and report."""
