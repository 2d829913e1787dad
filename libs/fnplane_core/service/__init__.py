"""The scaffold that makes every service look and fail alike."""

from fnplane_core.service.guards import PUBLIC, Guard, requires
from fnplane_core.service.routing import part, provided, router
from fnplane_core.service.scaffold import Service, ServiceSettings, Wiring

__all__ = ["PUBLIC", "Guard", "Service", "ServiceSettings", "Wiring", "part", "provided", "requires", "router"]
