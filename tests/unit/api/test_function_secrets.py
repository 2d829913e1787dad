"""Tests of the rules by which deploys, rollbacks and `secret set` change a function's secrets."""

import hashlib
import json
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_api.schema import SCHEMA
from fnplane_api.secrets.model import MAX_REPLACED, SecretsRecord
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.rollout_state import RolloutStage, RolloutState
from fnplane_api.versions.store import FunctionVersion, VersionStore, secrets_path
from fnplane_contracts.api.deployments import GpuSpecFields
from fnplane_contracts.api.function_requests import NewFunction
from fnplane_contracts.errors import Invalid, Unavailable
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.secrets import MAX_FUNCTION_RECORD_BYTES, encoded_size
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_ess.schema import SCHEMA as ESS_SCHEMA
from fnplane_ess.secrets.service import SecretService
from tests.support.builders import NOW
from tests.support.in_process_ess import InProcessEss
from tests.support.plane import CONTAINER, CPU


@pytest.fixture
async def store(tmp_path):
    """SQLite alone, as each test would add all of `api`'s tables to the shared Cassandra."""
    yield (store := SqliteStore(tmp_path / "store.db"))
    await store.close()


class Function:
    """One function, on which a test takes the steps of rollouts."""

    def __init__(self, store, vault):
        self.id, self.now = uuid4(), NOW
        keyspace, ess_keyspace = Keyspace(store, SCHEMA), Keyspace(store, ESS_SCHEMA)
        self.ess = InProcessEss(
            SecretService(ess_keyspace, EnvelopeCipher(ess_keyspace, vault, self.clock), self.clock)
        )
        self.store = VersionStore(keyspace)
        self.secrets = FunctionSecrets(keyspace, self.store, self.ess, lambda _: None, self.clock)

    def clock(self):
        self.now += timedelta(milliseconds=1)
        return self.now

    async def versions(self):
        return await self.store.versions.list("team", self.id)

    async def row(self, version):
        return await self.store.get("team", self.id, version.id)

    async def held(self, version):
        return (await self.ess.read(secrets_path(self.id, version.id))).data

    async def plan(self, *listed, **offered):
        return await self.secrets.plan(await self.versions(), offered, [*listed, *offered], [])

    async def set(self, **values):
        await self.secrets.set(await self.versions(), values)

    async def register(self, values, variables=(), **state):
        definition = NewFunction.model_validate(CONTAINER).to_definition().changed(secret_environment=list(variables))
        version = FunctionVersion(
            account="team",
            function_id=self.id,
            id=uuid4(),
            created_at=self.clock(),
            definition=definition,
            secret_names=list(values),
            rollout=RolloutState(**state),
        )
        async with self.secrets.creating(version, values):
            return await self.store.versions.insert(version)

    async def start(self, version, stage=None):
        deployment = Deployment(id=uuid4(), specs=[], created_at=self.now, updated_at=self.now)
        return await self.store.change(
            version,
            lambda it: it.changed(
                status=FunctionStatus.ACTIVE, deployment=deployment, rollout=it.rollout.changed(stage=stage)
            ),
        )

    async def stop(self, version):
        await self.store.change(version, lambda it: it.changed(status=FunctionStatus.INACTIVE, deployment=None))

    async def switch_to(self, version):
        for other in await self.versions():
            await (self.start if other.id == version.id else self.stop)(other)

    async def stage(self, *listed, **offered):
        version = await self.register((await self.plan(*listed, **offered)).values, [*listed, *offered])
        return await self.start(version, RolloutStage.ARRIVING)

    async def roll_to(self, version):
        await self.secrets.bring_up_to_date(version)
        await self.switch_to(version)
        await self.secrets.commit(await self.start(version, RolloutStage.ARRIVING))
        return await self.start(version)

    async def deploy(self, *listed, **offered):
        return await self.roll_to(await self.stage(*listed, **offered))

    async def deploy_as_release_0_1(self, **values):
        digest = hashlib.scrypt(json.dumps(values, sort_keys=True).encode(), salt=b"s", n=2**14, r=8, p=5, dklen=16)
        await self.switch_to(version := await self.register(values, secrets=f"s:{digest.hex()}"))
        return version

    async def set_as_release_0_1(self, version, **values):
        await self.ess.write(secrets_path(self.id, version.id), merged := await self.held(version) | values)
        await self.store.change(
            version, lambda it: it.changed(secret_names=list(merged), secrets_revision=it.secrets_revision + 1)
        )


@pytest.fixture
def function(store, tmp_path):
    return Function(store, FileVault(tmp_path / "keys.json"))


async def test_a_replaced_value_comes_back_only_by_being_set(function):
    first = await function.deploy(A="old")
    await function.set(A="new")
    plan = await function.plan(A="old")
    assert (plan.values, plan.ignored, plan.missing) == ({"A": "new"}, ["A"], [])
    await function.deploy(A="newer")
    assert await function.secrets.values_of(first) == {"A": "newer"}
    assert await function.held(await function.roll_to(first)) == {"A": "newer"}
    await function.set(A="old")
    assert await function.held(first) == {"A": "old"}
    assert (await function.plan(A="newer")).values == {"A": "old"}


async def test_a_name_that_was_set_stays_and_one_that_a_deploy_dropped_is_kept_for_a_rollback(function):
    first = await function.deploy(A="a", B="b")
    await function.set(ADDED="x", B="rotated")
    assert await function.held(await function.deploy("A")) == {"A": "a", "ADDED": "x"}
    assert (await function.plan("B", "C")).missing == ["C"]
    assert await function.held(await function.roll_to(first)) == {"A": "a", "B": "rotated", "ADDED": "x"}


async def test_a_deploy_that_fails_changes_nothing(function):
    first = await function.deploy(A="good")
    await function.stop(failed := await function.stage(A="typo", B="b"))
    assert await function.secrets.values_of(first) == (await function.plan("A")).values == {"A": "good"}
    assert (await function.plan("B")).missing == ["B"]
    assert await function.secrets.values_of(failed) == (await function.plan(A="typo", B="b")).values


async def test_a_commit_does_not_undo_a_secret_that_was_set_during_the_rollout(function):
    await function.deploy(A="old")
    await function.stop(staged := await function.stage(A="staged"))
    await function.set(A="set")
    await function.switch_to(staged)
    await function.secrets.commit(staged)
    assert (await function.plan("A")).values == await function.secrets.values_of(staged) == {"A": "set"}


async def test_a_version_that_is_up_to_date_is_not_written(function):
    before = await function.row(version := await function.deploy(A="a"))
    await function.set(A="a")
    await function.roll_to(version)
    after = await function.row(version)
    assert (after.secrets_revision, after.restart_revision) == (before.secrets_revision, before.restart_revision)


async def test_a_removed_value_is_not_accepted_from_a_deploy(function):
    await function.deploy(A="revoked")
    await function.deploy()
    await function.secrets.unset(await function.versions(), "A")
    with pytest.raises(Invalid, match="A was removed"):
        await function.plan(A="revoked")
    assert (await function.plan(A="issued")).values == {"A": "issued"}


async def test_rolling_back_a_version_that_has_the_calls_but_never_started_drops_its_value(function):
    first = await function.deploy(A="good")
    await function.stop(first)
    await function.start(await function.stage(A="typo"), RolloutStage.LEAVING)
    assert await function.held(await function.roll_to(first)) == {"A": "good"}


async def test_a_new_value_also_replaces_that_of_an_abandoned_canary(function):
    await function.deploy(A="old")
    await function.stop(abandoned := await function.stage(A="tried"))
    await function.deploy("A")
    assert (await function.plan(A="tried")).values == {"A": "tried"}
    await function.deploy(A="new")
    assert (await function.plan(A="tried")).values == await function.secrets.values_of(abandoned) == {"A": "new"}


async def test_a_deploy_of_a_canarys_code_needs_no_value_to_keep_the_canarys(function):
    await function.deploy(A="stale")
    stable, canary = await function.deploy(A="old"), await function.stage(A="new", B="b")
    versions = await function.versions()
    for offered in ({}, {"A": "stale"}):
        assert (await function.secrets.plan(versions, offered, ["A", "B"], versions)).identical == [canary.id]
    assert stable.id in (await function.secrets.plan(versions, {"A": "old"}, ["A"], versions)).identical
    assert (await function.plan("A")).values == {"A": "old"}
    assert [it.name for it in await function.secrets.describe(versions)] == ["A", "B"]


async def test_a_version_that_took_over_through_nvcfs_routes_gives_the_function_its_values(function):
    await function.deploy(A="old")
    await function.switch_to(await function.register({"A": "new"}))
    assert (await function.plan(A="old")).values == {"A": "new"}
    await function.secrets.prepare_to_serve(third := await function.register({"A": "newer"}))
    await function.switch_to(third)
    assert (await function.plan(A="new")).values == {"A": "newer"}


@pytest.mark.parametrize("has_served", [False, True])
async def test_failed_rollouts_replace_no_value_of_a_function_that_serves_nothing(function, has_served):
    if has_served:
        await function.stop(await function.deploy_as_release_0_1(A="served"))
    for value in ("first", "second"):
        await function.register({"A": value}, specs=[GpuSpecFields.model_validate(CPU)])
    assert (await function.plan(A="first")).values == {"A": "first"}
    assert (await function.plan("A")).values == {"A": "served" if has_served else "second"}


async def test_a_value_set_on_the_main_version_is_the_functions_but_one_set_on_a_canary_is_not(function):
    main = await function.deploy(A="old")
    await function.secrets.merge(await function.row(main), {"A": "new"})
    await function.secrets.merge(await function.stage("A"), {"A": "on trial"})
    assert (await function.plan(A="old")).values == await function.secrets.values_of(main) == {"A": "new"}


@pytest.mark.parametrize("rotations", [1, 6])
async def test_the_rotations_of_release_0_1_outlast_a_stale_deploy_and_a_rollback(function, rotations):
    first = await function.deploy_as_release_0_1(A="leaked", B="b")
    second = await function.deploy_as_release_0_1(A="leaked", B="b")
    for number in range(rotations):
        await function.set_as_release_0_1(second, A=f"value {number}", ADDED="x")
    expected = {"A": f"value {rotations - 1}", "B": "b", "ADDED": "x"}
    assert await function.held(await function.deploy(A="leaked", B="b")) == expected
    assert await function.held(await function.roll_to(first)) == expected


async def test_a_value_that_only_the_fingerprint_of_release_0_1_remembers_does_not_come_back(function):
    version = await function.deploy_as_release_0_1(A="leaked")
    for number in range(5):
        await function.set_as_release_0_1(version, A=f"value {number}")
    await function.deploy("A")
    assert (await function.plan(A="leaked")).ignored == ["A"]
    assert (await function.plan(A="fresh")).values == {"A": "fresh"}


async def test_a_rotation_that_a_stale_deploy_of_release_0_1_undid_can_be_deployed_again(function):
    await function.set_as_release_0_1(await function.deploy_as_release_0_1(A="leaked"), A="rotated")
    await function.deploy_as_release_0_1(A="rotated")
    await function.deploy_as_release_0_1(A="leaked")
    assert await function.held(await function.deploy(A="rotated")) == {"A": "rotated"}
    assert (await function.plan(A="leaked")).ignored == ["A"]


async def test_the_first_rollout_after_release_0_1_can_change_a_value(function):
    first = await function.deploy_as_release_0_1(A="old")
    assert await function.held(await function.deploy(A="new")) == {"A": "new"}
    assert await function.secrets.values_of(first) == {"A": "new"}


@pytest.mark.parametrize("writes", [1, 2], ids=["after the record", "after the copy"])
@pytest.mark.parametrize("is_retried", [True, False])
async def test_an_interrupted_rotation_is_finished(function, writes, is_retried):
    version, write, written = await function.deploy(A="old"), function.ess.write, []

    async def write_then_fail(*arguments, **options):
        written.append(await write(*arguments, **options))
        if len(written) == writes:
            raise Unavailable("The connection was lost.")

    function.ess.write = write_then_fail
    with pytest.raises(Unavailable):
        await function.set(A="new")
    function.now += timedelta(minutes=6)
    await (function.set(A="new") if is_retried else function.secrets.sweep())
    after = await function.row(version)
    assert (await function.held(version), after.restart_revision, after.changing_secrets) == ({"A": "new"}, 1, [])


def test_a_record_stays_within_its_limit_and_remembers_the_first_and_the_latest_values():
    record = SecretsRecord().replacing(("A", number) for number in range(2 * MAX_REPLACED))
    for number in range(20):
        record = record.committing({f"NAME_{number}": "x" * 30_000})
    assert encoded_size(record.model_dump(mode="json")) < MAX_FUNCTION_RECORD_BYTES
    assert record.is_replaced("A", 0)
    assert record.is_replaced("A", 2 * MAX_REPLACED - 1)
