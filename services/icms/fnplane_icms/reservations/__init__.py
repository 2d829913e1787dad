"""GPUs of a cluster that are kept for one account."""
