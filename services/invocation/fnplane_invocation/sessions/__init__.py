"""The gRPC and WebSocket frontend, and the sticky sessions that keep a client on one instance."""

from fnplane_invocation.sessions.binder import BindingSettings
from fnplane_invocation.sessions.door import Sessions

__all__ = ["BindingSettings", "Sessions"]
