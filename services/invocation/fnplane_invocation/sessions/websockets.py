"""Tells a WebSocket client that its instance was stopped, so that it can distinguish this from a failure."""

from collections.abc import Iterator
from contextlib import contextmanager

from fnplane_core.service.client import UPGRADE
from fnplane_core.service.websocket_frames import SERVICE_RESTART
from fnplane_invocation.relay import Relay
from fnplane_relay.frames import INSTANCE_STOPPED
from fnplane_relay.link import Broken

_CLOSING_SECONDS = 5


@contextmanager
def closing_if_stopped(relay: Relay) -> Iterator[None]:
    """If the instance is stopped during the block, close an open WebSocket with the code for a service restart."""
    try:
        yield
    except Broken as error:
        if relay.status != 101 or error.abort.detail != INSTANCE_STOPPED:
            raise
        relay.scope[UPGRADE].close(SERVICE_RESTART, "The instance was stopped. Connect again.", within=_CLOSING_SECONDS)
