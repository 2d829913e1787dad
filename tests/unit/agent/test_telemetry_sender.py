"""Tests of the credentials with which an instance's telemetry is sent."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace
from uuid import uuid4

from fnplane_agent.telemetry.sender import OtlpSender
from fnplane_contracts.telemetries import Telemetries, TelemetryDestination
from fnplane_core.net.egress import EgressGuard
from tests.support.builders import task_launch
from tests.support.otlp import OtlpSink


async def test_every_signal_uses_a_new_credential_while_it_is_being_fetched():
    async def destinations(assignment):
        await asyncio.sleep(0)  # Like any request, this lets other tasks run.
        token = f"token-{assignment.launch.secrets_revision}"
        return {
            id: TelemetryDestination(name="a", url=sink.url, protocol="HTTP", provider="OTEL_COLLECTOR", value=token)
        }

    id = uuid4()
    telemetries = Telemetries(logs_telemetry_id=id, metrics_telemetry_id=id)
    assignment = SimpleNamespace(launch=task_launch(telemetries=telemetries, secrets_revision=1))
    secrets = SimpleNamespace(destinations=destinations)
    with OtlpSink() as sink:
        async with aclosing(OtlpSender(lambda: assignment, secrets, EgressGuard(("127.0.0.1",)), print)) as sender:
            await sender.refresh_destinations()
            assignment.launch = assignment.launch.changed(secrets_revision=2)
            assert await asyncio.gather(*(sender.send(signal, b"") for signal in telemetries.ids)) == [True, True]
    assert [export.headers["authorization"] for export in sink.exports] == ["Bearer token-2"] * 2
