"""The code that runs inside instances' pods, and its contract with the agent."""
