"""Tests of balancing requests over a service's replicas."""

from types import SimpleNamespace

import httpx

from fnplane_core.clients.replicas import Replicas


async def test_a_frozen_replica_is_tried_only_now_and_then_until_it_answers():
    world = SimpleNamespace(now=0, frozen="a")

    def network(request):
        if request.url.host == world.frozen:
            raise httpx.ReadTimeout("")
        return httpx.Response(200, text=request.url.host)

    async def answer():
        try:
            return (await http.get("http://service/")).text
        except httpx.ReadTimeout:
            return "timeout"

    async def six_answers():
        return sorted([await answer() for _ in range(6)])

    replicas = Replicas(["http://a", "http://b"], httpx.MockTransport(network), lambda: world.now)
    async with httpx.AsyncClient(transport=replicas) as http:
        for world.now in (0, 60):
            assert await six_answers() == [*"bbbbb", "timeout"]
        world.now, world.frozen = 120, None
        assert await six_answers() == [*"aaabbb"]
