"""The function's end of the relay."""

from fnplane_relay.worker.exchange import Function
from fnplane_relay.worker.health import Health
from fnplane_relay.worker.station import Worker

__all__ = ["Function", "Health", "Worker"]
