"""Tells a WebSocket client that its instance was stopped, so that it can distinguish this from a failure."""

from collections.abc import Iterator
from contextlib import contextmanager

from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.websocket_frames import SERVICE_RESTART
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_relay.protocol.frames import INSTANCE_STOPPED
from fnplane_relay.protocol.link import CallAborted

_WEBSOCKET_CLOSE_SECONDS = 5


@contextmanager
def close_websocket_on_stop(context: RequestContext) -> Iterator[None]:
    """If the instance is stopped during the block, close an open WebSocket with the code for a service restart."""
    try:
        yield
    except CallAborted as error:
        if context.status != 101 or error.abort.detail != INSTANCE_STOPPED:
            raise
        context.scope[UPGRADE].close(
            SERVICE_RESTART, "The instance was stopped. Connect again.", within=_WEBSOCKET_CLOSE_SECONDS
        )
