"""The call protocol and both its ends: the dispatcher, behind the doors, and the worker, beside each instance."""
