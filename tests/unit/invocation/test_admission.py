"""Tests of the cache of admission decisions, and of the limit on the lookups behind it."""

import asyncio
import math
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane_contracts.errors import Forbidden, NotFound, Overloaded
from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_contracts.scopes import Scope
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.identity.keys import KEY_PREFIX, digest_of
from fnplane_core.server.draining import DrainState
from fnplane_invocation.pipeline.admission import Admission
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_relay.dispatcher import Dispatcher, QueueLimits
from tests.support.waiting import eventually

ROUTE = Route(function_id=uuid4(), version_id=uuid4(), account="a", status=FunctionStatus.ACTIVE, inference_url="/")
TARGET = CallTarget(ROUTE.function_id, None)


class Replica:
    """Admission in front of stand-ins for `apikeys` and `api`. A key's name is its account."""

    def __init__(self):
        self.accounts, self.routes, self.lookups = {"a", "b"}, [ROUTE], 0
        self.api_responds = asyncio.Event()
        self.api_responds.set()
        self.authenticator = Authenticator(None, [], self, "nvcf", None)
        dispatcher = Dispatcher(MemoryBus(), QueueLimits())
        self.route_table = RouteTable(SimpleNamespace(routes=self._routes), dispatcher, self.authenticator.epoch)
        self.admission = Admission(self.authenticator, None, self.route_table, DrainState())

    async def principal_of_key(self, key, _):
        account = key.removeprefix(KEY_PREFIX)
        return (
            Principal("me", account, frozenset({Scope.INVOKE_FUNCTION}), math.inf) if account in self.accounts else None
        )

    async def _routes(self, function_id):
        self.lookups += 1
        routes = [route for route in self.routes if route.function_id == function_id]
        await self.api_responds.wait()
        return routes


def request(account="a"):
    return RequestContext({}, None, None, {b"authorization": f"Bearer {KEY_PREFIX}{account}".encode()})


async def test_a_decision_is_reused_only_for_its_own_credential_and_target():
    admission = Replica().admission
    assert admission.cached(request(), TARGET) is None
    await admission.admit(request(), TARGET)
    assert admission.cached(request(), TARGET) == [ROUTE]
    await admission.authenticate(request("b"))
    assert admission.cached(request("b"), TARGET) is None
    assert admission.cached(request(), CallTarget(ROUTE.function_id, uuid4())) is None


async def test_a_revoked_key_or_a_removed_route_is_refused_at_once():
    replica = Replica()
    await replica.admission.admit(request(), TARGET)
    replica.routes = []
    replica.route_table.evict(ROUTE.function_id)
    with pytest.raises(NotFound):
        await replica.admission.admit(request(), TARGET)
    replica.accounts.clear()
    replica.authenticator.forget_key(digest_of(f"{KEY_PREFIX}a"))
    with pytest.raises(Forbidden):
        await replica.admission.admit(request(), TARGET)


async def test_a_decision_that_a_change_overtook_is_not_reused():
    replica = Replica()
    replica.api_responds.clear()
    overtaken = asyncio.create_task(replica.admission.admit(request(), TARGET))
    await eventually(lambda: replica.lookups)
    replica.route_table.evict(ROUTE.function_id)
    replica.api_responds.set()
    await overtaken
    assert replica.admission.cached(request(), TARGET) is None


async def test_made_up_function_ids_cause_few_lookups_and_do_not_affect_other_accounts():
    replica = Replica()
    flood = [replica.admission.admit(request("b"), CallTarget(uuid4(), None)) for _ in range(1000)]
    assert {type(it) for it in await asyncio.gather(*flood, return_exceptions=True)} == {NotFound, Overloaded}
    assert replica.lookups < 300
    assert await replica.admission.admit(request(), TARGET) == [ROUTE]


async def test_many_refusals_by_one_function_do_not_keep_the_account_from_another():
    admission, undeployed = Replica().admission, CallTarget(uuid4(), None)
    for _ in range(200):
        with pytest.raises(NotFound):
            await admission.admit(request(), undeployed)
    assert await admission.admit(request(), TARGET) == [ROUTE]
