"""Workloads (groups of identical instances), and the controller that creates, places and stops the instances."""
