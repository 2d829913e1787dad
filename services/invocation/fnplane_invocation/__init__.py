"""The doors through which functions are called."""
