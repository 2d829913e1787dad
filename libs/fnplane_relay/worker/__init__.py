"""The function's side of the relay, which admits calls from the bus and forwards them to one instance."""

from fnplane_relay.worker.exchange import Function
from fnplane_relay.worker.health import Health
from fnplane_relay.worker.station import Worker

__all__ = ["Function", "Health", "Worker"]
