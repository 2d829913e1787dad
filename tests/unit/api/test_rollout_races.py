"""Tests of requests that race to start a rollout, with the order of their reads and writes fixed."""

from uuid import uuid4

import pytest

from fnplane_api.functions.service import FunctionService
from fnplane_api.rollouts.model import Rollout
from fnplane_api.rollouts.observer import FunctionObserver
from fnplane_api.rollouts.service import RolloutService
from fnplane_api.rollouts.store import RolloutLock, RolloutStore, bucket_of_account
from fnplane_api.schema import SCHEMA
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.api.rollouts import NewRollout
from fnplane_contracts.errors import Conflict
from fnplane_core.identity import Principal
from fnplane_core.store import Keyspace
from tests.support.builders import NOW
from tests.support.plane import CONTAINER


async def test_a_deploy_waits_for_a_first_deploy_that_starts_between_its_reads(store):
    keyspace, request = Keyspace(store, SCHEMA), NewRollout.model_validate({"function": CONTAINER})
    versions, definition = VersionStore(keyspace), request.function.to_definition()
    fields = {"requestDigest": "", "action": "DEPLOY", "name": definition.name, "startedBy": "me", "createdAt": NOW}
    first = Rollout(**fields, id=uuid4(), function_id=uuid4())
    version = FunctionVersion(
        account="team", function_id=first.function_id, id=uuid4(), created_at=NOW, definition=definition
    )

    class StartsTheFirstDeployAfterARead(RolloutStore):
        async def locks_of(self, account):
            if not (locks := await super().locks_of(account)):
                bucket, subject = bucket_of_account(account), f"name:{first.name}"
                await self.locks.insert(RolloutLock(bucket=bucket, account=account, subject=subject, current=first))
                await versions.versions.insert(version)
            return locks

    # The request must be refused before it needs what is left out here.
    observer, functions = FunctionObserver(versions, None, None), FunctionService(versions, *[None] * 7)
    service = RolloutService(StartsTheFirstDeployAfterARead(keyspace), observer, None, functions, None, None, None)
    with pytest.raises(Conflict, match=f"Rollout {first.id} of {first.name} is in progress"):
        await service.start(
            Principal(account="team", subject="you", scopes=frozenset(), expires_at=None), request, None
        )
