"""Runs instances on the agent's own host, through the process and Docker runtimes."""
