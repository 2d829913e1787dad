"""Tests of what is built on first use, and of the warm-up that builds the rest."""

import asyncio
import gc

import httpx2 as httpx
import pytest
from fastapi import FastAPI

from fnplane_contracts.base import ApiModel
from fnplane_core import warmup
from fnplane_core.service import PUBLIC, include, router
from fnplane_core.service.bodies import BodyLimits
from fnplane_core.service.budget import BodyBudget
from fnplane_core.service.deferred_routes import build_later
from tests.support.waiting import eventually


@pytest.fixture
def app():
    class Note(ApiModel):
        text: str

    routes = router("/notes")

    @routes.get("/{name}", dependencies=PUBLIC)
    async def read_note(name: str) -> Note:
        return Note(text=name)

    @routes.delete("/{name}", dependencies=PUBLIC, status_code=204)
    async def delete_note(name: str) -> None: ...

    app = FastAPI(openapi_url=None)
    include(app.router, routes, prefix="/v1")
    limits = BodyLimits(size=1024, depth=8, items=8, values=80, budget=BodyBudget(1024))
    app.state.model, app.state.components = Note, {BodyLimits: limits}
    return app


def built(app):
    return [route.name for route in app.routes if "built" in vars(route)]


async def test_a_request_builds_only_the_route_that_it_matches(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://notes") as http:
        assert (await http.get("/v1/notes/a/b")).status_code == 404
        assert not built(app)
        assert not app.state.model.__pydantic_complete__
        assert (await http.get("/v1/notes/a")).json() == {"text": "a"}
        assert built(app) == ["read_note"]
        assert (await http.put("/v1/notes/a")).status_code == 405


async def test_the_warm_up_builds_every_route_and_model(app, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)  # Other tests run in this process.
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    monkeypatch.setattr(warmup, "_deferred_models", lambda: [app.state.model])
    monkeypatch.setattr(warmup, "_postponed", warmup.deque())
    build_later(app.router)
    warming = asyncio.create_task(warmup.warm_up_until(stop := asyncio.Event()))
    await eventually(lambda: built(app) == ["read_note", "delete_note"])
    assert app.state.model.__pydantic_complete__
    assert not warming.done()
    stop.set()
    await warming
