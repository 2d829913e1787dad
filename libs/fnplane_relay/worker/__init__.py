"""The worker, which accepts calls from the bus and forwards them to one function instance."""

from fnplane_relay.worker.health import HealthChecker
from fnplane_relay.worker.upstream import Upstream
from fnplane_relay.worker.worker import Worker

__all__ = ["HealthChecker", "Upstream", "Worker"]
