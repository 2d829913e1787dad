"""Calls that last: gRPC and WebSocket, and the bindings that keep a client on one instance."""

from fnplane_invocation.sessions.binder import BindingSettings
from fnplane_invocation.sessions.door import Sessions

__all__ = ["BindingSettings", "Sessions"]
