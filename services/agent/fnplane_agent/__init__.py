"""The agent, which runs the function and task instances of one cluster.

The agent opens every connection to the control plane. The control plane never connects to the agent.
"""
