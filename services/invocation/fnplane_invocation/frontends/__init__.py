"""The frontends, each of which accepts function calls in one protocol.

All of them pass their calls to the same pipeline, which authenticates, routes and dispatches them.
"""
