"""Workloads, and the controller that creates, places and stops their instances."""
