"""The start-up of the `autoscaler` service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI

from fnplane_autoscaler.metrics import ScalingMetrics
from fnplane_autoscaler.promql import PromqlSource
from fnplane_autoscaler.scaler import Scaler
from fnplane_autoscaler.settings import Settings
from fnplane_autoscaler.timeseries import TimeseriesClient
from fnplane_core.bus.notices import FLEET_CHANGED
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.loops import repeat
from fnplane_core.service import Service, Wiring
from fnplane_relay.protocol.load import LoadAggregator


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring) -> AsyncIterator[FastAPI]:
    """Start the autoscaler, and yield its app.

    This starts the loop that scales deployments, and the background work that collects their load metrics.
    """
    async with Service("autoscaler", settings, wiring) as service:
        load_aggregator = LoadAggregator(service.bus)
        metrics = ScalingMetrics(service.metrics)
        promql = None
        if settings.timeseries_db_url:
            client = TimeseriesClient(settings)
            service.push_async_callback(client.close)
            promql = PromqlSource(settings, client, metrics.queries)
        scaler = Scaler(settings, service.client(IcmsClient), load_aggregator, promql, metrics)
        service.hold(load_aggregator.listen(scaler.load_reported))
        service.hold(FLEET_CHANGED.listen(service.bus, scaler.fleet_changed))
        await service.run(scaler.loop.run())
        if promql:
            poll = partial(promql.poll, scaler.loop.wake)
            await service.run(repeat("Reading load", poll, every=settings.timeseries_db_poll_seconds))
        yield service.app()
