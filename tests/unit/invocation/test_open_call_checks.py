"""Tests of rechecking the authorization of calls that are still open."""

import asyncio
import math
from dataclasses import dataclass

from fnplane_contracts.errors import Forbidden, Unavailable
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.loops import background, repeat
from fnplane_invocation.pipeline.revocations import CHECK_INTERVAL_SECONDS, RevocationMonitor
from tests.support.waiting import eventually


class FakeApiKeys:
    """A fake `apikeys` client whose behaviour is selected by the key's `reference` argument.

    "down" raises `Unavailable`, "stuck" never returns, and "slowly revoked" reports a revoked key after a delay.
    """

    async def principal_of_key_reference(self, account, owner_id, reference, namespace):
        if reference == "down":
            raise Unavailable("It does not answer.")
        await asyncio.sleep({"stuck": math.inf, "slowly revoked": 1.5 * CHECK_INTERVAL_SECONDS}[reference])


@dataclass(eq=False)
class FakeOpenCall:
    caller: Principal
    arrived = 0
    access = ended_by = None

    def revoke(self, error):
        self.ended_by = error


async def test_a_slow_refusal_ends_its_call_while_other_checks_fail_or_hang():
    authenticator = Authenticator(None, [], FakeApiKeys(), "nvcf", None)
    revocations = RevocationMonitor(authenticator, None)
    calls = stuck, down, revoked = [
        FakeOpenCall(Principal("me", "a", frozenset({Scope.INVOKE_FUNCTION}), math.inf, key=key))
        for key in ("stuck", "down", "slowly revoked")
    ]
    for call in calls:
        revocations.add(call)
    async with background(repeat("Checking", revocations.check, every=CHECK_INTERVAL_SECONDS)):
        assert isinstance(await eventually(lambda: revoked.ended_by), Forbidden)
    assert stuck.ended_by is down.ended_by is None
    await revocations.close()
    await authenticator.close()
