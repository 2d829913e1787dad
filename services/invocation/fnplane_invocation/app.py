from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import Field, PositiveInt
from starlette.types import ASGIApp

from fnplane_core.clients.api import ApiClient
from fnplane_core.notices import ROUTES_CHANGED
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_invocation.directory import Directory
from fnplane_invocation.door import Door
from fnplane_invocation.routes import routes
from fnplane_relay.dispatcher import Dispatcher, QueueLimits

_CORS = {
    "allow_credentials": True,
    "max_age": 86400,
    "expose_headers": ["nvcf-reqid", "nvcf-status", "nvcf-percent-complete", "retry-after"],
}


class Settings(ServiceSettings):
    max_queued_calls: PositiveInt = QueueLimits.calls_per_version
    max_queued_bytes: PositiveInt = QueueLimits.bytes
    region: str = Field("local", pattern=r"^[A-Za-z0-9_.-]+$")


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[ASGIApp]:
    async with Service("invocation", settings, wiring, alive="OK") as service:
        dispatcher = Dispatcher(service.bus, QueueLimits(settings.max_queued_calls, settings.max_queued_bytes))
        directory = Directory(service.client(ApiClient), dispatcher)
        authenticator = service.authenticator(api_keys=True)
        door = Door(authenticator, directory, dispatcher, settings.region)
        service.push_async_callback(directory.close)
        service.hold(ROUTES_CHANGED.listen(service.bus, directory.changed))
        await service.run(dispatcher.run(), directory.loop.run())
        yield door.in_front_of(service.app([routes], [door, authenticator], cors=_CORS))
