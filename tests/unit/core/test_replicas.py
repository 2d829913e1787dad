"""Tests of balancing requests over a service's replicas."""

from types import SimpleNamespace

import httpx2 as httpx

from fnplane_core.clients.transports import ReplicaTransport


async def test_frozen_replica_is_retried_only_occasionally_until_it_responds():
    world = SimpleNamespace(now=0, frozen="a")

    def network(request):
        if request.url.host == world.frozen:
            raise httpx.ReadTimeout("")
        return httpx.Response(200, text=request.url.host)

    async def responder():
        try:
            return (await http.get("http://service/")).text
        except httpx.ReadTimeout:
            return "timeout"

    async def six_responders():
        return sorted([await responder() for _ in range(6)])

    replicas = ReplicaTransport(["http://a", "http://b"], httpx.MockTransport(network), lambda: world.now)
    async with httpx.AsyncClient(transport=replicas) as http:
        for world.now in (0, 60):
            assert await six_responders() == [*"bbbbb", "timeout"]
        world.now, world.frozen = 120, None
        assert await six_responders() == [*"aaabbb"]
