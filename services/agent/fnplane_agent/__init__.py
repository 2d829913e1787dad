"""What runs on one cluster. It only dials out."""
