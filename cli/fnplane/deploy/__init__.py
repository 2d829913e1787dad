"""The client's side of `fnplane deploy`.

This package reads a user's files, pins and uploads what they name, and builds the request for a rollout. The control
plane plans and runs the rollout.
"""
