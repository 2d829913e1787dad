"""The FastAPI scaffold, which gives every service the same authentication, errors, audit log and probes."""

from fnplane_core.service.deferred_routes import include
from fnplane_core.service.guards import PUBLIC, Guard, requires
from fnplane_core.service.routing import get_component, provided, router
from fnplane_core.service.scaffold import Service, ServiceSettings, Wiring

__all__ = [
    "PUBLIC",
    "Guard",
    "Service",
    "ServiceSettings",
    "Wiring",
    "get_component",
    "include",
    "provided",
    "requires",
    "router",
]
