"""The message bus: publish, subscribe and request, with at-most-once delivery."""

from fnplane_core.bus.interface import (
    MAX_PAYLOAD,
    Bus,
    Handler,
    Message,
    NoResponder,
    Subscription,
    is_connected,
    request,
)

__all__ = ["MAX_PAYLOAD", "Bus", "Handler", "Message", "NoResponder", "Subscription", "is_connected", "request"]
