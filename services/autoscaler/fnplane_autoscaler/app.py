from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from fnplane_autoscaler.scaler import Scaler
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.notices import FLEET_CHANGED
from fnplane_core.service import Service, ServiceSettings, Wiring
from fnplane_relay.load import LoadBoard


class Settings(ServiceSettings):
    pass


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    async with Service("autoscaler", settings, wiring) as service:
        board = LoadBoard(service.bus)
        scaler = Scaler(service.client(IcmsClient), board)
        service.hold(board.listen(scaler.loop.wake))
        service.hold(FLEET_CHANGED.listen(service.bus, scaler.fleet_changed))
        await service.run(scaler.loop.run())
        yield service.app()
