"""The bus port: publish, subscribe and request, at most once."""

from fnplane_core.bus.port import MAX_PAYLOAD, Bus, Handler, Message, NoResponder, Subscription, is_connected, request

__all__ = ["MAX_PAYLOAD", "Bus", "Handler", "Message", "NoResponder", "Subscription", "is_connected", "request"]
