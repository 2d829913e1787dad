"""The agent's exchanges with the control plane.

The agent polls for the list of instances that it should run, starts and stops instances to match that list, and sends
heartbeats.
"""
