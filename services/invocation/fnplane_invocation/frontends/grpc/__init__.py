"""The gRPC and WebSocket frontend, and the sticky sessions that keep a client on one instance."""

from fnplane_invocation.frontends.grpc.frontend import GrpcFrontend
from fnplane_invocation.frontends.grpc.sessions import StickySessionSettings

__all__ = ["GrpcFrontend", "StickySessionSettings"]
